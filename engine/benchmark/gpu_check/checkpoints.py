"""Random checkpoints with the shapes of real ones."""

from dataclasses import dataclass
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
    tied: bool = False

    def save(self, folder: Path, device: torch.device, auto_class: Any = transformers.AutoModelForCausalLM) -> str:
        """Saves a checkpoint whose weights are large enough for an attention bug to show in the logits."""
        config = transformers.AutoConfig.for_model(
            "llama",
            num_hidden_layers=self.layers,
            hidden_size=self.hidden,
            intermediate_size=self.inner,
            num_attention_heads=self.heads,
            num_key_value_heads=self.kv_heads,
            vocab_size=self.vocabulary,
            tie_word_embeddings=self.tied,
            max_position_embeddings=16384,
            initializer_range=self.hidden**-0.5,
            bos_token_id=None,
            eos_token_id=list(range(self.vocabulary - 1, 256, -_SOLUTION_TOKENS)),
        )
        torch.manual_seed(0)
        with device:
            auto_class.from_config(config, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="4GB")
        _tokenizer(self.vocabulary).save_pretrained(folder)
        return str(folder)


SHAPES = {
    "toy": Shape(2, 128, 256, 2, 1, vocabulary=1024),
    "1B": Shape(16, 2048, 8192, 32, 8, tied=True),  # Llama 3.2
    "8B": Shape(32, 4096, 14336, 32, 8),  # Llama 3.1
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
