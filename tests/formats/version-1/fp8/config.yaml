format_version: 1
budget: 24
seed: 0
vote: weighted
aggregation: null
concurrency: 64
reuse: true
tensor_parallel: 1
replicas: null
url: null
output: null
experiment: null
run_name: null
tags: {}
model:
  name: ./generator
  dtype: auto
  devices: auto
  context: null
  batch_tokens: 384
  quantize: null
kv:
  pages: null
  memory_gb: null
  page_size: 16
  host_gb: null
  bus: null
cluster:
  kind: local
  address: null
  threads: null
  wait_seconds: 60.0
sampling:
  temperature: 0.7
  top_k: 40
  top_p: 1.0
prompt:
  system: null
  examples: []
  step_separator: '

    '
  final_step: '[Tt]he answer is[\s:]*[^\s:]'
  max_step_tokens: 6
  max_steps: 12
  max_tokens: 12
data:
  path: problems.jsonl
  train_path: null
  hub:
    id: null
    subset: null
    test: test
    train: null
  columns:
    question: null
    answer: null
    id: null
  split: null
  test_fraction: 0.25
  limit: null
  seed: 0
search:
  _target_: branchwise.engine.Adaptive
  margin: 0.18
  keep: 0.5
  retries: 1
  wave: 1
grader:
  _target_: null
verifier:
  format: null
  step_separator: null
  context: null
  dtype: auto
  devices: auto
  kv:
    pages: null
    memory_gb: null
    page_size: 16
    host_gb: null
    bus: null
  quantize: null
  kind: prm
  uri: prm/model
  workers: null
  socket: null
labels:
  method: outcome
  solutions: 6
  rollouts: 4
  path: null
  test: []
train:
  problems: null
  soft: true
  layers: null
  backbone: null
  init: null
  lora_rank: null
  ranks: 1
  precision: auto
  learning_rate: null
  epochs: 2.0
  max_steps: null
  pack_tokens: 512
  batch_packs: 4
  validation_fraction: 0.1
  validate_every: 25
  patience: 4
gate:
  path: null
  fraction: 0.25
  min_spearman: 0.98
  max_drift: 0.05
registry:
  name: null
pipeline:
  verifiers:
  - prm
  quantize: false
  deploy: false
schedule:
  port: 4200
  jobs:
    nightly-evaluation:
      flow: evaluate
      cron: 0 2 * * *
      timezone: UTC
      overrides:
      - verifier=head
      baseline: null
    weekly-retraining:
      flow: retrain
      cron: 0 4 * * 0
      timezone: UTC
      overrides:
      - verifier=head
      baseline: null
serve:
  host: 127.0.0.1
  port: 8000
  allow_no_key: false
  queue: 256
  deadline: 300.0
  max_budget: 32768
  efforts:
    minimal: 0.25
    low: 0.5
    medium: 1.0
    high: 4.0
    xhigh: 16.0
    max: 64.0
deploy:
  canaries: 16
  min_accuracy: 0.0
  summary_seconds: 60.0
  on_promotion: false
workload: decode
bench:
  peers: null
  peer_dtype: same
  repeats: 3
  branches:
  - 1
  - 16
  - 64
  prompt_tokens: 256
  long_prompt_tokens: 2048
  new_tokens: 32
  problems: 16
  width: 16
  children: 4
  depth: 4
  nodes:
  - 1000
  - 10000
plan:
  memory_gb: 79.0
  reserve_gb: 4.0
  fp8: false
  prompt_tokens: 512
  paths: 4
  children: 4
  depth: 16
  step_tokens: 128
