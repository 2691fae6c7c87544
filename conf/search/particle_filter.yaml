_target_: branchwise.engine.ParticleFilter
width: 8 # particles at the start
temperature: 0.1 # of the softmax over scores that they are drawn by
restart: true # search again while the budget lasts
