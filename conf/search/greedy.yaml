_target_: branchwise.engine.Greedy
