_target_: branchwise.engine.Choice
