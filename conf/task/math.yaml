_target_: branchwise.engine.Math
