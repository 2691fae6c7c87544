"""`train-prm`: the flow, the labels that it trains on, and the scoring that judges its result."""
