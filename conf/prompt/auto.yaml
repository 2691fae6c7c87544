# Each field that you do not set follows from the verifier's card, or else from the preset that suits the task.
system: auto
examples: auto
instruction: auto
step_separator: auto
final_step: auto
max_step_tokens: auto
max_steps: auto
max_tokens: auto
thinking: auto
thinking_budget: auto
min_thinking: auto
thought_step_tokens: auto
template_args: auto
cue: auto
