_target_: branchwise.engine.ParticleFilter
width: 8 # particles at the start
temperature: 0.1 # softmax temperature for resampling the particles by score
restart: true # search again while the budget lasts
