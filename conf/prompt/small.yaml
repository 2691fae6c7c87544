# For small chat models: three worked examples teach them one step a line and a closing answer line.
system: Solve the problem step by step. Write one short step per line, and end with "The answer is N."
examples:
  - question: A shelf holds 27 jars. Nina takes 8 jars away and then puts 4 new jars on it. How many jars are on the shelf now?
    solution: |-
      After Nina takes 8 jars, there are 27 - 8 = 19 jars.
      After she adds 4 jars, there are 19 + 4 = 23 jars.
      The answer is 23.
  - question: Omar had some stamps. He got 12 more from his aunt and now has 31. How many stamps did he have at first?
    solution: |-
      Omar has 31 stamps after getting 12 more.
      So at first he had 31 - 12 = 19 stamps.
      The answer is 19.
  - question: A baker fills 6 trays with 8 rolls each and shares the rolls equally among 4 shops. How many rolls does each shop get?
    solution: |-
      The baker has 6 * 8 = 48 rolls.
      Each shop gets 48 / 4 = 12 rolls.
      The answer is 12.
step_separator: "\n" # ends a step
final_step: '[Tt]he answer is[\s:]*[^\s:]' # a step that matches ends the solution
max_step_tokens: 96 # after which a step is ended, and the solution goes on
max_steps: 20 # in one solution
max_tokens: 320 # in one solution
