"""`tune`: the flow, the models and prompts that it tries, and the evaluations that confirm its pick."""
