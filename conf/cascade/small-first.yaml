# The 360M model with its head, and then the command's own model and search.
stages:
  small:
    overrides: [model=smollm2-360m, search=adaptive, verifier=head]
    threshold: null
  large:
    overrides: []
