# @package _global_
# A 1B Llama with an 8B PRM on MATH-500, for one GPU. Never run here: it is only known to compose.
defaults:
  - override /model: llama-3.2-1b
  - override /verifier: rlhflow-8b
  - override /prompt: boxed
  - override /task: math
  - override /data: math500
  - override /search: dvts

budget: 16384
model:
  batch_tokens: 4096
