"""The model in training: a transformers backbone with TRL's two-class head, run on packs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from branchwise.engine.prm.calibration import Calibration
from branchwise.engine.prm.training.packing import Pack
from branchwise.engine.runtime import checkpoint


class Scorer(torch.nn.Module):
    """Weights are fp32. With `bfloat16`, the backbone's products are not; the head's always are."""

    def __init__(self, backbone: str, lora_rank: int | None, bfloat16: bool) -> None:
        super().__init__()
        options = {"num_labels": 2, "dtype": torch.float32, "classifier_dropout": 0.0}
        config = checkpoint.read_config(backbone)
        config.update({**options, "use_cache": False})
        auto_class = transformers.AutoModelForTokenClassification
        self.model: Any = checkpoint.read_model(backbone, auto_class, config=config, dtype=torch.float32)
        if "score.weight" not in checkpoint.Weights(backbone):
            torch.nn.init.zeros_(self.model.score.weight)  # so that the first steps do not push noise into the backbone
        if lora_rank:
            import peft

            adapters = peft.LoraConfig(r=lora_rank, lora_alpha=2 * lora_rank, target_modules=r".*_proj")
            self.model.model = peft.get_peft_model(self.model.model, adapters)
        self._bfloat16 = bfloat16

    def forward(self, pack: Pack) -> Tensor:
        """The log-odds at each labelled position."""
        device = self.model.score.weight.device
        sees = torch.eye(len(pack.tokens), dtype=torch.bool)
        for index, parent in enumerate(pack.parents):
            if parent >= 0:
                sees[index] |= sees[parent]
        sees = sees.to(device)
        with torch.autocast(device.type, torch.bfloat16, enabled=self._bfloat16):
            hidden = self.model.model(
                input_ids=torch.tensor([pack.tokens], device=device),
                position_ids=sees.sum(1)[None] - 1,
                attention_mask=sees[None, None],
            ).last_hidden_state
        logits: Tensor = self.model.score(hidden[0, pack.labelled].float())
        return logits[:, 1] - logits[:, 0]

    def trainable(self) -> dict[str, Tensor]:
        return {name: weight.detach().cpu().clone() for name, weight in self.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def export(self, weights: Mapping[str, Tensor], calibration: Calibration, folder: Path) -> None:
        """Saves a plain token classifier, with adapters merged and the calibration folded into its head."""
        self.load_state_dict(weights, strict=False)
        model = self.model
        if hasattr(model.model, "merge_and_unload"):
            model.model = model.model.merge_and_unload()
        model.score.weight *= calibration.slope
        model.score.bias *= calibration.slope
        model.score.bias[1] += calibration.shift
        if self._bfloat16:
            model.model.bfloat16()
        # ZeRO has made every weight a view of one buffer, which safetensors refuses.
        model.save_pretrained(folder, state_dict={name: weight.clone() for name, weight in model.state_dict().items()})
