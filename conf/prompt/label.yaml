# For classification. The labels follow each text, as prompt.instruction.
system: You sort texts into categories. You do not answer them.
examples: []
step_separator: "\n"
final_step: null
max_step_tokens: 96
max_steps: 32
max_tokens: 192
