"""Tiny random checkpoints. Their weights are exact in 16 bits."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from branchwise.engine import Engine, KVConfig, ModelConfig, Prompt

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = Prompt(max_step_tokens=7, max_steps=3, max_tokens=20, cue=False)

_TEMPLATE = (
    "{% for turn in messages %}<|start|>{{ turn.role }}\n{{ turn.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)


def tiny_tokenizer():
    """Bytes, and two tokens into which a line break is fused."""
    merges = [(".", "Ċ"), ("Ċ", "T")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *("".join(pair) for pair in merges)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, merges))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    names = {"bos_token": "<|start|>", "eos_token": "<|end|>", "extra_special_tokens": ["<extra_0>"]}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=_TEMPLATE, **names)


def tiny_model(architecture="llama", auto_class=transformers.AutoModelForCausalLM, seed=0, **options):
    """An option of `...` leaves that field out of the config."""
    tokenizer = tiny_tokenizer()
    shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    shape |= {"head_dim": 16, "num_hidden_layers": 2, "vocab_size": 272, "max_position_embeddings": 1024}
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    torch.manual_seed(seed)
    fields = {name: value for name, value in (shape | tokens | options).items() if value is not ...}
    return randomized(auto_class.from_config(transformers.AutoConfig.for_model(architecture, **fields)))


def randomized(model):
    for name, weight in model.named_parameters():  # large enough for attention, biases and norms to matter
        weight.data = (torch.randn_like(weight) * 0.1 + ("norm" in name)).bfloat16().float()
    return model.eval()


def save_tiny(folder, model=None, **options):
    (model or tiny_model(**options)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def tiny_engine(folder, pages=512, prompt=PROMPT, **options):
    return Engine.load(ModelConfig(folder, devices="cpu", **options), prompt, KVConfig(pages))
