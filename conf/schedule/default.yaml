port: 4200 # for the Prefect server that `branchwise schedule` starts if PREFECT_API_URL is not set
work_pool: null # of your Prefect server, whose workers then run the jobs. null: `branchwise schedule` runs them
# A job's overrides apply after the command's. Set a job to null to disable it.
jobs:
  nightly-evaluation:
    flow: evaluate # or retrain, or tune
    cron: "0 2 * * *"
    timezone: UTC
    overrides: []
    baseline: null # a run's id, name or folder. null: this job's first run, until one is significantly better
  weekly-retraining:
    flow: retrain # label, train, gate; then quantize and gate again, for a separate model
    cron: "0 4 * * 0"
    timezone: UTC
    overrides: []
