_target_: branchwise.engine.BestFirst
children: 2 # steps sampled from the best open node
discount: 0.7 # on a node's worth each time that it is expanded
