_target_: branchwise.engine.Code
public_tests: 1 # of each problem's tests, those that the model and verifier=tests may see. Hidden ones decide the grade
seconds: 10 # of processor time, for each case of input and output, or for all other tests together
memory_mb: 1024
site_packages: false # let programs import this environment's packages, and not only those that their tests import
unsafe_no_sandbox: false # run a model's code with your own rights, where bubblewrap cannot run
