# @package _global_
# A 70B Llama on four 80 GB GPUs, with a 7B PRM on a fifth. Never run here: it is only known to compose.
defaults:
  - override /model: llama-3.1-70b
  - override /verifier: qwen2.5-math-prm-7b
  - override /prompt: boxed
  - override /task: math
  - override /data: math500
  - override /search: beam

budget: 32768
tensor_parallel: 4
concurrency: 50 # with kv.pages, as `branchwise plan` calculates
kv:
  pages: 32000
model:
  batch_tokens: 2048
verifier:
  devices: cuda:4
