# @package _global_
defaults:
  - override /prompt: choice
task:
  _target_: branchwise.engine.Choice
