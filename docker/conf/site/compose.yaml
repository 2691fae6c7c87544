# @package _global_
# Shared by the gateway and the scheduled jobs, so that what is promoted is deployed with the same settings.
defaults:
  - override /verifier: prm

verifier:
  workers: 1
  socket: /sockets/verifiers
serve:
  host: 0.0.0.0
deploy:
  on_promotion: true
# data:
#   path: /data/problems.csv
