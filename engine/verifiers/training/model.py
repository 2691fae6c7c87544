"""The model in training: a transformers backbone with TRL's two-class head, run on packs."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recompute

from branchwise.engine.models import checkpoint
from branchwise.engine.verifiers.calibration import Calibration
from branchwise.engine.verifiers.training.attention import Forest, forest_attention
from branchwise.engine.verifiers.training.packing import Pack
from branchwise.engine.verifiers.training.zero import gather

_ATTENTION = "branchwise_forest"


class TrainableRewardModel(torch.nn.Module):
    """With `bfloat16`, the backbone's matmuls and frozen weights are bf16. The rest, and the head, is fp32."""

    def __init__(self, backbone: str, lora_rank: int | None, bfloat16: bool, checkpointing: bool = False) -> None:
        super().__init__()
        transformers.AttentionInterface.register(_ATTENTION, forest_attention)
        dtype = torch.bfloat16 if lora_rank and bfloat16 else torch.float32
        config = checkpoint.read_config(backbone)
        config.update({"num_labels": 2, "dtype": dtype, "classifier_dropout": 0.0, "use_cache": False})
        auto_class = transformers.AutoModelForTokenClassification
        self.model: Any = checkpoint.read_model(
            backbone, auto_class, config=config, dtype=dtype, attn_implementation=_ATTENTION
        )
        stored = checkpoint.Weights(backbone)
        for name, weight in self.model.score.float().named_parameters("score"):
            # A stored head is read again, unrounded. A new one is zero, so that it pushes no noise into the backbone.
            weight.data.copy_(stored.get(name)) if name in stored else weight.data.zero_()
        if checkpointing:  # transformers' own switch needs training mode, which would turn any dropout on
            for layer in self.model.model.layers:
                layer.forward = partial(recompute, layer.forward, use_reentrant=False)
        if lora_rank:
            import peft

            adapters = peft.LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules=r".*_proj")
            self.model.model = peft.get_peft_model(self.model.model, adapters)
        self.uses_bfloat16 = bfloat16

    def forward(self, pack: Pack) -> Tensor:
        """Returns the log-odds at each labelled position."""
        device = next(self.buffers()).device  # under ZeRO-3, accessing a weight would gather it out of order
        forest = Forest(pack.parents, device)
        # Autocast's cache would hold a bf16 copy of every trained weight until the pass ends.
        with torch.autocast(device.type, torch.bfloat16, enabled=self.uses_bfloat16, cache_enabled=False):
            embedded = self.model.model.embed_tokens(torch.tensor([pack.tokens], device=device))
            embedded = embedded.float().requires_grad_()  # ZeRO-3 takes a layer's gradients once its input has one
            hidden = self.model.model(
                inputs_embeds=embedded, position_ids=forest.positions[None], forest=forest
            ).last_hidden_state
        logits: Tensor = self.model.score(hidden[0, pack.labelled].float())
        return logits[:, 1] - logits[:, 0]

    def trainable(self) -> dict[str, Tensor]:
        """Gathers the trainable weights in host memory. Every rank must call it, and only rank 0 gets them."""
        return gather({name: weight for name, weight in self.named_parameters() if weight.requires_grad})

    @torch.no_grad()
    def export(self, weights: Mapping[str, Tensor], calibration: Calibration, folder: Path) -> None:
        """Saves a plain token classifier, with adapters merged and the calibration folded into its head."""
        self.load_state_dict(weights, strict=False, assign=True)
        model = self.model
        if hasattr(model.model, "merge_and_unload"):
            model.model = model.model.merge_and_unload()
        model.score.weight *= calibration.slope
        model.score.bias *= calibration.slope
        model.score.bias[1] += calibration.shift
        if self.uses_bfloat16:
            model.model.bfloat16()
        model.save_pretrained(folder)
