"""A tiny checkpoint of each public format, and its scores from one plain pass over the whole sequence."""

import json
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.models import save_tiny, tiny_model, tiny_tokenizer

TAG = "\u043a\u0438"
SYSTEM = "Please reason step by step, and put your final answer within \\boxed{}."


def save_trl(folder, **options):
    return save_tiny(folder, tiny_model(auto_class=transformers.AutoModelForTokenClassification, **options))


def save_format(folder, name, **options):
    """Returns the checkpoint's scorer: (question, steps) to scores."""
    if name == "trl":
        save_trl(folder, **options)
        return lambda question, steps: trl_scores(folder, question, steps)
    architecture = {"qwen": "qwen2", "skywork": "qwen2", "math_shepherd": "mistral"}.get(name, "llama")
    model = tiny_model(**{"architecture": architecture} | options)
    save_tiny(folder, model)
    mlp = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 2))
    value = torch.nn.Linear(64, 1)
    if name in ("qwen", "skywork"):
        head = mlp.state_dict(prefix="score.") if name == "qwen" else value.state_dict(prefix="v_head.summary.")
        save_file(load_file(folder / "model.safetensors") | head, folder / "model.safetensors")
        config = json.loads((folder / "config.json").read_text())
        config["architectures"] = ["Qwen2ForProcessRewardModel" if name == "qwen" else "Qwen2ForRewardModel"]
        (folder / "config.json").write_text(json.dumps(config))
    tokenizer = tiny_tokenizer()

    @torch.no_grad()
    def scores(question, steps):
        ids, places = _sequence(name, tokenizer, question, steps)
        hidden = model.model(torch.tensor([ids])).last_hidden_state[0, places]
        if name == "skywork":
            return value(hidden).sigmoid()[:, 0].tolist()
        logits = (
            mlp(hidden) if name == "qwen" else model(torch.tensor([ids])).logits[0, places][:, tokenizer.encode("-+")]
        )
        return logits.softmax(-1)[:, 1].tolist()

    return scores


@torch.no_grad()
def trl_scores(folder, question, steps):
    model = transformers.AutoModelForTokenClassification.from_pretrained(Path(folder), dtype=torch.float32)
    ids, places = _sequence("trl", transformers.AutoTokenizer.from_pretrained(folder), question, steps)
    return model(torch.tensor([ids])).logits[0, places].softmax(-1)[:, 1].tolist()


def _sequence(name, tokenizer, question, steps):
    """The tokens of a whole solution, and where each step's score is read."""
    encode, start = tokenizer.encode, [tokenizer.bos_token_id]
    if name in ("trl", "skywork"):
        ids, places = start + encode(question + "\n" * (name == "skywork")), []
        for step in steps:
            ids += encode(step) + encode("\n")
            places.append(len(ids) - 1)
        return ids, places
    if name == "math_shepherd":
        ids = start + encode(question + " " + "\n".join(f"Step {k}: {step} {TAG}" for k, step in enumerate(steps, 1)))
        return ids, [at for at, token in enumerate(ids) if token == encode(TAG)[-1]]
    if name == "qwen":
        turns, mark = (
            [("system", SYSTEM), ("user", question), ("assistant", "<extra_0>".join([*steps, ""]))],
            "<extra_0>",
        )
    else:
        said = [f"{question} {steps[0]}", *steps[1:]]
        turns, mark = [turn for step in said for turn in (("user", step), ("assistant", "+"))], "+"
    ids = tokenizer.apply_chat_template([{"role": role, "content": text} for role, text in turns])["input_ids"]
    return ids, [at - (name == "rlhflow") for at, token in enumerate(ids) if token == encode(mark)[0]]
