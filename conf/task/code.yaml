# @package _global_
defaults:
  - override /prompt: code
task:
  _target_: branchwise.engine.Code
  public_tests: 1 # of each problem's tests, those that the model and verifier=tests may see. The rest decide the grade
  seconds: 10 # of processor time, for a program and all its tests
  memory_mb: 1024
  site_packages: false # let programs import this environment's packages, and not only the standard library
  unsafe_no_sandbox: false # run a model's code with your own rights, where bubblewrap cannot run
budget: 1024
