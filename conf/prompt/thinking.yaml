# @package _global_
# For thinking models: a thought of up to 10,000 tokens, and then the reply.
prompt:
  system: null # with one, SmolLM3 loses its template's own instruction, and mostly skips the thought
  examples: []
  step_separator: "\n\n"
  final_step: null
  max_step_tokens: 512
  max_steps: 128
  max_tokens: 12288
  thinking: true
  thinking_budget: 10240
  thought_step_tokens: 128

budget: 16384
sampling: { temperature: model, top_k: model, top_p: model }
