# @package _global_
defaults:
  - override /prompt: chat
task:
  _target_: branchwise.engine.Text
  ignore_case: true
