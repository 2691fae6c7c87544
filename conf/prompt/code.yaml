# For programs: the solution ends with its first code block.
system: Write the Python code that is asked for, in one code block, with no explanation.
examples: []
step_separator: "```\n"
final_step: '(?s)```.+```\n'
max_step_tokens: 512
max_steps: 4
max_tokens: 512
