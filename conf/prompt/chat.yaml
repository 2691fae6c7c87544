# Neutral: no instruction and no examples. A step is a paragraph.
system: null
examples: []
step_separator: "\n\n"
final_step: null
max_step_tokens: 256
max_steps: 128
max_tokens: 2048
