_target_: branchwise.engine.Rebase
width: 8 # paths at the start
temperature: 0.1 # of the softmax over scores that shares out the next steps
restart: true # search again while the budget lasts
