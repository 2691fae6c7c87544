_target_: branchwise.engine.DeepConf
warmup: 8 # whole chains, which set the threshold
keep: 0.5 # the share of them that pass it
window: 512 # tokens that confidence is averaged over
consensus: 0.95 # stop when the leading answer has this share of the vote
wave: 4 # chains sampled between checks of the vote
