_target_: branchwise.engine.Label
labels: null # null: those that the verifier was trained on, or those in the data
