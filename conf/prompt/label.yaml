# For classification. The labels follow each text, as prompt.instruction. With no examples, a small model favours one label.
system: You sort texts into categories. You do not answer them.
examples:
  - question: |-
      The striker scored twice in the second half.

      Which of these labels fits the text above best?
      - business
      - science
      - sport
    solution: sport
  - question: |-
      The soup was cold, and nobody came to our table.

      Which of these labels fits the text above best?
      - negative
      - neutral
      - positive
    solution: negative
  - question: |-
      Could you book me a seat to Madrid on Friday?

      Which of these labels fits the text above best?
      - alarm
      - music
      - travel
      - weather
    solution: travel
step_separator: "\n"
final_step: null
max_step_tokens: 96
max_steps: 32
max_tokens: 192
