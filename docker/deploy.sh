#!/bin/sh
# `branchwise deploy` on port 8000, as a container's command: it lasts as long as the gateway, and SIGTERM drains it.
set -eu
folder=$BRANCHWISE_HOME/deployments/8000
trap 'branchwise deploy stop serve.port=8000; exit' TERM INT
# A restart serves what was served last. The settings may name a release that was refused or rolled back.
if [ -e "$folder/releases.json" ]; then set -- resume "$@"; fi
branchwise deploy "$@" serve.port=8000
tail --follow --pid=$$ "$folder/gateway.log" &
flock --shared "$folder/running.lock" true &
wait $!
