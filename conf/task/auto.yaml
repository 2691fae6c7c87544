_target_: branchwise.engine.Auto
