"""A verifier as an `mlflow.pyfunc` model, stored as code and not as a pickle."""

from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from mlflow.pyfunc import save_model
from mlflow.pyfunc.model import PythonModel
from pydantic import TypeAdapter

from branchwise.engine.engine import Engine
from branchwise.engine.errors import InputError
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
        pip_requirements=[f"branchwise>={version('branchwise')}"],
    )


class VerifierModel(PythonModel):
    def load_context(self, context: Any) -> None:
        # The weights lie at the model's root, where every release reads them. MLflow tells only where artifacts lie.
        self._verifier, self._engine = load_verifier(Path(context.artifacts["card"]).parent.parent), None
        if self._verifier.taps:
            model = TypeAdapter(ModelConfig).validate_python(context.model_config["model"])
            self._engine = Engine.load(model, TypeAdapter(Prompt).validate_python(context.model_config["prompt"]))

    def predict(self, context: Any, model_input: list[dict[str, Any]], params: Any = None) -> list[dict[str, Any]]:
        rows = [_solution(number, row) for number, row in enumerate(model_input)]
        return [scored._asdict() for scored in score_solutions(self._verifier, self._engine, rows)]


def _solution(number: int, row: Mapping[str, Any]) -> Labelled:
    question, given = row.get("question"), row.get("steps")
    steps = () if isinstance(given, str) or not hasattr(given, "__len__") else tuple(row["steps"])
    if not (isinstance(question, str) and steps and all(isinstance(step, str) for step in steps)):
        raise InputError(f"Row {number} needs a `question`, as text, and its `steps`, as a list of texts.")
    return Labelled(question, steps, (None,) * len(steps))
