_target_: branchwise.engine.BestOfN
n: null # null: as many as the budget pays for
