_target_: branchwise.engine.MCTS
children: 3 # steps sampled from a leaf
exploration: 0.5 # higher favours rarely visited nodes over those with a high mean score
parallel: 2 # leaves expanded at once
