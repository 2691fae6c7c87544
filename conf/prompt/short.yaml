# For questions whose answer is a name, a date or a few words: the examples teach a model to give that alone.
system: Answer with a name, a date, a number or a few words alone, and not with a sentence.
examples:
  - { question: "Which instrument measures air pressure?", solution: Barometer }
  - { question: "Who composed the opera Carmen?", solution: Georges Bizet }
  - { question: "In which year did the Suez Canal open?", solution: "1869" }
step_separator: "\n"
final_step: null
max_step_tokens: 96
max_steps: 32
max_tokens: 192
cue: true
