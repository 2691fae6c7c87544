"""A verifier as an `mlflow.pyfunc` model, stored as code and not as a pickle."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mlflow.pyfunc import save_model
from mlflow.pyfunc.model import PythonModel
from pydantic import BaseModel, Field, TypeAdapter

from branchwise.engine.engine import Engine
from branchwise.engine.runtime.loader import ModelConfig
from branchwise.engine.search.prompt import Prompt
from branchwise.engine.verifiers.card import FILE as CARD_FILE
from branchwise.engine.verifiers.labels.labelled import Labelled
from branchwise.engine.verifiers.loader import load_verifier
from branchwise.engine.verifiers.offline import score_solutions


def write_flavor(target: Path, verifier: Path, config: Mapping[str, Any]) -> None:
    """Writes what MLflow needs beside the verifier's files. A head's `config` has its `model` and `prompt`."""
    save_model(
        str(target),
        python_model=str(Path(__file__).with_name("pyfunc_model.py")),
        artifacts={"card": str(verifier / CARD_FILE)},
        model_config=dict(config) or None,
        pip_requirements=[],  # a package of our name on a public index need not be ours
    )


class Solution(BaseModel):
    question: str
    steps: list[str] = Field(min_length=1)


class VerifierModel(PythonModel):
    def load_context(self, context: Any) -> None:
        # The weights lie at the model's root, where every release reads them. MLflow tells only where artifacts lie.
        self._verifier, self._engine = load_verifier(Path(context.artifacts["card"]).parent.parent), None
        if self._verifier.taps:
            model = TypeAdapter(ModelConfig).validate_python(context.model_config["model"])
            self._engine = Engine.load(model, TypeAdapter(Prompt).validate_python(context.model_config["prompt"]))

    def predict(self, context: Any, model_input: list[Solution], params: Any = None) -> list[dict[str, object]]:
        rows = [Labelled(row.question, tuple(row.steps), (None,) * len(row.steps)) for row in model_input]
        return [scored._asdict() for scored in score_solutions(self._verifier, self._engine, rows)]
