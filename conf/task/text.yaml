_target_: branchwise.engine.Text
ignore_case: true # false also makes articles and punctuation count
