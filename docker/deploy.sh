#!/bin/sh
# `branchwise deploy` on port 8000, as a container's command: it lasts as long as the gateway, and SIGTERM drains it.
set -eu
folder=$BRANCHWISE_HOME/deployments/8000
trap 'branchwise deploy stop; exit' TERM INT
branchwise deploy "$@" serve.port=8000
tail --follow --pid=$$ "$folder/gateway.log" &
flock --shared "$folder/running.lock" true &
wait $!
