# One thinking model, which first answers with no thought, under the command's prompt and verifier.
stages:
  direct:
    overrides: [prompt.thinking=false, search=greedy, budget=2048]
    threshold: null
  thinking:
    overrides: [prompt=thinking, search=best_of_n, search.n=1, verifier=none, verifier.uri=null]
