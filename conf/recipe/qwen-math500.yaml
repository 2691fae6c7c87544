# @package _global_
# Qwen2.5-Math-7B with its PRM on MATH-500, for one 80 GB GPU. Never run here: it is only known to compose.
defaults:
  - override /model: qwen2.5-math-7b
  - override /verifier: qwen2.5-math-prm-7b
  - override /prompt: boxed
  - override /task: math
  - override /data: math500
  - override /search: beam

budget: 16384
# As the model's publisher prompts and samples it.
prompt:
  system: Please reason step by step, and put your final answer within \boxed{}.
sampling:
  top_p: 0.8
model:
  batch_tokens: 4096
