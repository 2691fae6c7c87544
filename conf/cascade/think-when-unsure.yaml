# One thinking model, which first answers with no thought. It needs a head for that model, trained with prompt=boxed.
stages:
  direct:
    overrides: [prompt=boxed, search=greedy, verifier=head, budget=2048]
    threshold: null
  thinking:
    overrides: [prompt=thinking, search=best_of_n, search.n=1, verifier=none]
