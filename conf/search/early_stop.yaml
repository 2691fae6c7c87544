_target_: branchwise.engine.EarlyStop
confidence: 0.95 # that the leading answer would stay ahead of the second
wave: 1 # solutions sampled between looks at the vote
