_target_: branchwise.engine.MCTS
children: 3 # steps sampled from a leaf
exploration: 0.5 # the weight of few visits, against a node's mean score
parallel: 2 # leaves expanded at once
