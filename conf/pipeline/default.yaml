# Trains the chosen verifier, then evaluates the search beside greedy decoding and majority voting.
verifiers:
  - ${verifier.kind}
quantize: false
deploy: false
