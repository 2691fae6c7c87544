# Every stage: a head and a separate PRM from the same labels, the PRM in FP8, a search with each, and one
# through a deployment of the last.
verifiers: [head, prm]
quantize: true
deploy: true
