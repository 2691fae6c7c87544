_target_: branchwise.engine.Calls
