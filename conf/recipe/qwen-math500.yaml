# @package _global_
# Qwen2.5-Math-7B with its PRM on MATH-500, for one 80 GB GPU. Never run here: it is only known to compose.
defaults:
  - override /model: qwen2.5-math-7b
  - override /verifier: qwen2.5-math-prm-7b
  - override /prompt: boxed
  - override /data: math500
  - override /search: beam

budget: 16384
model:
  batch_tokens: 4096
