#!/usr/bin/env bash
# Trains the heads of verifier.uri=builtin, in an empty folder: train.sh GSM8K_TRAIN.jsonl
# The same command resumes. It takes about 50 minutes on two cores.
set -euo pipefail
gsm8k=$1 here=$(dirname "$0")

# MODEL, the two arguments of problems.py, and overrides
train() {
    python -P "$here/problems.py" "$gsm8k" "$2" "$3" >"$1.jsonl"
    branchwise train-prm "model=$1" model.quantize=int8 "data.path=$1.jsonl" data.split=all train.problems=600 \
        labels.method=reference labels.corruptions=1 gate.fraction=0.15 "output=$1" "${@:4}"
    install -D -m 644 -t "$here/../engine/verifiers/heads/$1" "$1/model/branchwise.json" "$1/model/head.safetensors"
}

train smollm2-360m 2 0.5 labels.solutions=6
train smollm2-1.7b 5 0.08 labels.solutions=4 "train.layers=[18]" kv.memory_gb=8
