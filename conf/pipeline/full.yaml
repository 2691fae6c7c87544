# Every stage: a head and a separate PRM from the same labels, the PRM in FP8, and a search with each.
verifiers: [head, prm]
quantize: true
