_target_: branchwise.engine.DVTS
width: 4 # subtrees, each of which follows its own best step
children: 2 # steps sampled in each subtree at each depth
restart: true # search again while the budget lasts
