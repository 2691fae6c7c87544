"""The model in training: any decoder of transformers with TRL's two-class head, run on packs."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as recompute

from branchwise.engine.models.parameters import Parameters, read_body
from branchwise.engine.models.sizes import Sizes
from branchwise.engine.models.skeleton import Skeleton, find_layers
from branchwise.engine.verifiers.calibration import Calibration
from branchwise.engine.verifiers.training.attention import Forest, ForestAttention
from branchwise.engine.verifiers.training.packing import Pack
from branchwise.engine.verifiers.training.zero import gather


class TrainableRewardModel(nn.Module):
    """With `bfloat16`, the backbone's matmuls and frozen matrices are bf16. The rest, and the head, is fp32."""

    def __init__(self, backbone: str, lora_rank: int | None, bfloat16: bool, checkpointing: bool = False) -> None:
        super().__init__()
        stored, body = (
            Parameters(backbone),
            read_body(backbone, torch.bfloat16 if lora_rank and bfloat16 else torch.float32),
        )
        body.config._experts_implementation = "grouped_mm"  # a loop would make a whole gradient for each expert
        for weight in body.parameters():
            if weight.ndim == 1:  # norms take the fp32 residual stream
                weight.data = weight.data.float()
        # ZeRO-3 takes a layer's gradients once its input has one.
        body.get_input_embeddings().register_forward_hook(lambda _, __, embedded: embedded.float().requires_grad_())
        self._attention = ForestAttention(body)
        if checkpointing:  # transformers' own switch needs training mode, which would turn any dropout on
            for layer in find_layers(body):
                layer.forward = partial(recompute, layer.forward, use_reentrant=False)
        score = nn.Linear(body.get_input_embeddings().embedding_dim, 2)
        for name, weight in score.named_parameters("score"):
            # A new head is zero, so that it pushes no noise into the backbone.
            weight.data.zero_() if (known := stored.extra(name)) is None else weight.data.copy_(known)
        if lora_rank:
            import peft

            matrices = [matrix for layer in Sizes.of(stored.config).layers for matrix in layer.matrices]
            targets = "|".join(matrix.name for matrix in matrices if not matrix.experts)
            body = peft.get_peft_model(
                body, peft.LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules=targets)
            )
        self.model: Any = nn.ModuleDict({"model": body, "score": score})
        self.uses_bfloat16 = bfloat16
        # It tells the device. Under ZeRO-3, accessing a weight for that would gather it out of order.
        self._here = nn.Buffer(torch.empty(0), persistent=False)

    def forward(self, pack: Pack) -> Tensor:
        """Returns the log-odds at each labelled position. Its backward pass must come before the next call."""
        device = self._here.device
        self._attention.forest = forest = Forest(pack.parents, device)
        tokens = torch.tensor([pack.tokens], device=device)
        # With a mask, transformers does not take the positions for those of sequences that are packed end to end.
        inputs = {
            "input_ids": tokens,
            "position_ids": forest.positions[None],
            "attention_mask": torch.ones_like(tokens),
        }
        # Autocast's cache would hold a bf16 copy of every trained weight until the pass ends.
        with torch.autocast(device.type, torch.bfloat16, enabled=self.uses_bfloat16, cache_enabled=False):
            hidden = self.model.model(**inputs, use_cache=False).last_hidden_state
        logits: Tensor = self.model.score(hidden[0, pack.labelled].float())
        return logits[:, 1] - logits[:, 0]

    def trainable(self) -> dict[str, Tensor]:
        """Gathers the trainable weights in host memory. Every rank must call it, and only rank 0 gets them."""
        return gather({name: weight for name, weight in self.named_parameters() if weight.requires_grad})

    @torch.no_grad()
    def export(self, weights: Mapping[str, Tensor], calibration: Calibration, folder: Path) -> None:
        """Saves a plain token classifier, with adapters merged and the calibration folded into its head."""
        self.load_state_dict(weights, strict=False, assign=True)
        body, score, dtype = self.model.model, self.model.score, torch.bfloat16 if self.uses_bfloat16 else torch.float32
        if hasattr(body, "merge_and_unload"):
            body = body.merge_and_unload()
        score.weight *= calibration.slope
        score.bias *= calibration.slope
        score.bias[1] += calibration.shift
        for weight in body.parameters():
            weight.data = weight.data.to(dtype)
        architecture = type(body).__name__.removesuffix("Model") + "ForTokenClassification"
        body.config.update(
            {"architectures": [architecture], "num_labels": 2, "dtype": dtype, "classifier_dropout": 0.0}
        )
        body.config.save_pretrained(folder)
        skeleton = Skeleton(body.config)
        tensors = body.state_dict(prefix=f"{skeleton.names[skeleton.body]}.") | score.state_dict(prefix="score.")
        save_file(
            {name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
        )
