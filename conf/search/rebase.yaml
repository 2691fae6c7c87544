_target_: branchwise.engine.Rebase
width: 8 # paths at the start
temperature: 0.1 # softmax temperature for allocating the next steps by score
restart: true # search again while the budget lasts
