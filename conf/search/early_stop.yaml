_target_: branchwise.engine.EarlyStop
confidence: 0.95 # stop at this probability that the leading answer stays ahead of the runner-up
wave: 1 # solutions sampled between checks of the vote
