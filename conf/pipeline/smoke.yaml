# @package _global_
# Every stage at toy size. It shows that the parts work together; its accuracies mean nothing.
defaults:
  - override /model: smollm2-135m

pipeline:
  verifiers: [head, prm]
  quantize: true
  deploy: true
budget: 128
data:
  limit: 4
  hard_share: 0
prompt:
  max_tokens: 96
train:
  problems: 24
  lora_rank: 4
  max_steps: 3
  pack_tokens: 128
  batch_packs: 2
gate:
  fraction: 0.1
  required: false # 24 problems are too few to pass it
deploy:
  canaries: 2
registry:
  name: smoke
