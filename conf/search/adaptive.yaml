_target_: branchwise.engine.Adaptive
margin: 0.18 # higher asks for more agreement before stopping
keep: 0.5 # drop a step that scores under this fraction of the best solution's score
retries: 1 # how often a sample may resample a dropped step
wave: 1 # samples in parallel: higher lowers the latency and raises the cost
