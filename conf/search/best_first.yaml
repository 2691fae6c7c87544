_target_: branchwise.engine.BestFirst
children: 2 # steps sampled from the best open node
discount: 0.7 # multiplies a node's priority each time it is expanded
