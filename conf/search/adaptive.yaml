_target_: branchwise.engine.Adaptive
margin: 0.18 # it stops at a lead of this many points of score, times the root of the solutions that it can still afford
keep: 0.5 # a step that scores under this share of the best solution is dropped
retries: 1 # times that a sample draws a dropped step again, from the step before
wave: 1 # samples at a time: more lowers the latency and raises the cost
