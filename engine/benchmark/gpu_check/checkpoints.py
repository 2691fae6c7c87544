"""Random checkpoints with the shapes of real ones."""

from dataclasses import dataclass, field
from itertools import islice, product
from pathlib import Path
from string import ascii_letters
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

_STEP_TOKENS, _SOLUTION_TOKENS = 20, 200  # on average


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int = 128256
    family: str = "llama"
    options: dict[str, Any] = field(default_factory=dict)  # of its config

    def as_toy(self) -> "Shape":
        """Keeps what sets the family apart, and little else."""
        small = {name: 32 for name in ("head_dim", "moe_intermediate_size") if name in self.options}
        return Shape(2, 128, 64, 2, 1, 1024, self.family, self.options | small)

    def save(self, folder: Path, device: torch.device, auto_class: Any = transformers.AutoModelForCausalLM) -> str:
        """Saves a checkpoint whose weights are large enough for an attention bug to show in the logits."""
        config = transformers.AutoConfig.for_model(
            self.family,
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            intermediate_size=self.inner,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            vocab_size=self.vocabulary,
            initializer_range=self.hidden**-0.5,
            bos_token_id=None,
            pad_token_id=None,
            eos_token_id=list(range(self.vocabulary - 1, 256, -_SOLUTION_TOKENS)),
            **{"tie_word_embeddings": False, "max_position_embeddings": 16384} | self.options,
        )
        torch.manual_seed(0)
        with device:
            auto_class.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="4GB")
        _tokenizer(self.vocabulary).save_pretrained(folder)
        return str(folder)


SHAPES = {
    "1B": Shape(16, 2048, 8192, 32, 8, options={"tie_word_embeddings": True}),  # Llama 3.2
    "8B": Shape(32, 4096, 14336, 32, 8),  # Llama 3.1
}

_WINDOW = {"sliding_window": 128}  # shorter than the check's prompt
_GRANITE = {"embedding_multiplier": 12.0, "attention_multiplier": 1 / 64, "residual_multiplier": 0.22}
# The first two are whole. The others have real layers, and few of them.
FAMILIES = {
    "OLMo 2": Shape(16, 2048, 8192, 16, 16, 100352, "olmo2"),
    "Granite 3.1 MoE": Shape(
        24, 1024, 512, 16, 8, 49155, "granitemoe", {"num_local_experts": 32, "num_experts_per_tok": 8, **_GRANITE}
    ),
    "Gemma 2": Shape(4, 2304, 9216, 8, 4, 32768, "gemma2", _WINDOW),
    "Gemma 3": Shape(6, 1152, 6912, 4, 1, 32768, "gemma3_text", _WINDOW),
    "Phi-3": Shape(2, 3072, 8192, 32, 32, 32064, "phi3"),
    "Mixtral": Shape(1, 4096, 14336, 32, 8, 32000, "mixtral"),
    "Qwen3 MoE": Shape(2, 2048, 6144, 32, 4, 32768, "qwen3_moe", {"head_dim": 128, "moe_intermediate_size": 768}),
    "gpt-oss": Shape(
        2, 2880, 2880, 64, 8, 32768, "gpt_oss", {"num_local_experts": 32, "max_position_embeddings": 131072}
    ),
}


def _tokenizer(size: int) -> Any:
    """Builds a vocabulary of bytes and then words, some of which end a line."""
    words = map("".join, product(ascii_letters, repeat=4))
    pieces = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces += [word + "Ċ" * (index % _STEP_TOKENS == 0) for index, word in enumerate(islice(words, size - len(pieces)))]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)
