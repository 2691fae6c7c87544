#!/usr/bin/env bash
# Trains a head of verifier=builtin, in an empty folder: train.sh MODEL GSM8K_TRAIN.jsonl
# The same command resumes. Each head takes under an hour on two cores.
# A card gets the threshold of its own gate. docs/verifiers.md says where those of the shipped heads come from.
set -euo pipefail
model=$1 gsm8k=$2 here=$(dirname "$0")

# The last three arguments of problems.py, and overrides
train() {
    python -P "$here/problems.py" "$gsm8k" "$1" "$2" "$3" >"$model.jsonl"
    branchwise train-prm "model=$model" model.quantize=int8 task=math prompt=small \
        prompt.max_tokens=192 prompt.max_steps=12 prompt.max_step_tokens=64 \
        "data.path=$model.jsonl" data.split=all \
        labels.method=reference labels.corruptions=1 gate.fraction=0.15 "output=$model" "${@:4}"
    install -D -m 644 -t "$here/../engine/verifiers/heads/$model" "$model"/model/{branchwise.json,head.safetensors}
}

case $model in
smollm2-360m) train 2 2 0.5 train.problems=600 labels.solutions=6 ;;
smollm2-1.7b) train 2 5 0.08 train.problems=600 labels.solutions=4 "train.layers=[18]" kv.memory_gb=8 ;;
smollm3-3b) train 3 8 0 train.problems=330 labels.solutions=2 gate.required=false "train.layers=[21,27]" kv.memory_gb=8 ;;
*) echo "MODEL is smollm2-360m, smollm2-1.7b or smollm3-3b, not $model." >&2 && exit 2 ;;
esac
