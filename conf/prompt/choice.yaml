# For multiple choice: brief reasoning, one step a line, and a closing letter.
system: Reason briefly, one short step per line. End with "The answer is X.", where X is the letter of the right option.
examples: []
step_separator: "\n"
final_step: '[Tt]he answer is[\s:]*[^\s:]'
max_step_tokens: 96
max_steps: 16
max_tokens: 256
