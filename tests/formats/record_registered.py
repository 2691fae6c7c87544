"""Records what `record.py` does not: a head with two outputs as the registry holds it, and a run's queued inputs.

PYTHONPATH=tests python -P tests/formats/record_registered.py tests/formats/NAME
"""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

target, work = Path(sys.argv[1]).absolute(), Path(tempfile.mkdtemp())
shutil.copytree(Path(__file__).with_name("version-1") / "generator", work / "generator")
os.environ["BRANCHWISE_HOME"] = str(work / "home")
os.chdir(work)

from branchwise.flows.process.home import prepare_environment  # noqa: E402

prepare_environment()

from branchwise.engine import Engine, Prompt  # noqa: E402
from branchwise.engine.problem import family  # noqa: E402
from branchwise.engine.verifiers.card import Card  # noqa: E402
from branchwise.engine.verifiers.head_training import cross_fit  # noqa: E402
from branchwise.engine.verifiers.offline import score_solutions  # noqa: E402
from branchwise.flows.tracking.connection import store_folder  # noqa: E402
from branchwise.flows.tracking.pyfunc import write_flavor  # noqa: E402
from branchwise.flows.tracking.tracker import Tracker  # noqa: E402
from support.labels import learnable  # noqa: E402
from support.waiting import free_port  # noqa: E402

engine, rows = Engine.load("./generator", Prompt()), learnable(12, 2)
families = tuple(sorted({family(row.question) for row in rows}))
card = Card("head", "step", "\n", families, None, "./generator", engine.generator.fingerprint, (1,))
(head := cross_fit(rows.__iter__, card, engine).head).save(Path("head"))
write_flavor(Path("model"), Path("head"), {"model": {"name": "./generator"}, "prompt": {}})
shutil.copytree("head", "model", dirs_exist_ok=True)
# MLflow notes where the script lay, and loads it by its name alone.
Path("model/MLmodel").write_text(re.sub(r"(model_code_path: ).*/", r"\1", Path("model/MLmodel").read_text()))
scored = zip(rows, score_solutions(head, engine, rows[:2]), strict=False)
found = [{"question": row.question, "steps": row.steps, **scores._asdict()} for row, scores in scored]
Path("scores.json").write_text(json.dumps(found))

os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{free_port()}"
(tracker := Tracker("1" * 32)).start("stored", "waiting", {}, {}, None)
tracker.log_data_set("problems", "0123456789abcdef", "problems.jsonl", "evaluation")
tracker.log_model_used("m-" + "2" * 32)
tracker.set_status("FINISHED")
shutil.copytree(store_folder() / "outbox", "outbox")

shutil.copytree(work, target, ignore=shutil.ignore_patterns("home", "head", "generator", ".lock", "__pycache__"))
