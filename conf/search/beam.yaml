_target_: branchwise.engine.Beam
width: 4 # open paths kept at each depth
children: 2 # steps sampled from each path
restart: true # search again while the budget lasts
