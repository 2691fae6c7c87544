# For models that are trained on mathematics: one step a paragraph, and the answer in \boxed{}.
system: Work through the problem in short steps, with a blank line after each. Put the final answer in \boxed{}.
examples: []
step_separator: "\n\n"
final_step: '\\boxed\s*\{\s*[^\s}]' # not the empty box of a model that repeats the instruction
max_step_tokens: 256
max_steps: 40
max_tokens: 2048
