"""Records one of each stored format, by running the commands on a tiny model.

    PYTHONPATH=tests python -P tests/formats/record.py tests/formats/NAME

A release that raises a format's version adds a folder. No folder is ever recorded again.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

target, work = Path(sys.argv[1]).absolute(), Path(tempfile.mkdtemp())
os.environ["BRANCHWISE_HOME"] = str(work / "home")
os.chdir(work)

from branchwise.flows.process.home import prepare_environment  # noqa: E402

prepare_environment()

from branchwise.engine import Engine, Math, Prompt, Sampling, load_verifier  # noqa: E402
from branchwise.engine.data.dataset import DataConfig  # noqa: E402
from branchwise.engine.verifiers.labels.methods import Labelling  # noqa: E402
from branchwise.engine.verifiers.labels.reading import read_labels  # noqa: E402
from branchwise.engine.verifiers.labels.sampling import labelling_strategy, sample_labels  # noqa: E402
from branchwise.engine.verifiers.offline import score_solutions  # noqa: E402
from branchwise.flows.cli import main  # noqa: E402
from branchwise.flows.config.compose import compose_all  # noqa: E402
from branchwise.flows.config.schedule import job_file  # noqa: E402
from branchwise.flows.schedule import jobs  # noqa: E402
from branchwise.flows.tracking.connection import store_folder  # noqa: E402
from branchwise.flows.tracking.tracker import Tracker  # noqa: E402
from support.labels import learnable, write_rows  # noqa: E402
from support.models import save_tiny, tiny_model  # noqa: E402
from support.waiting import free_port  # noqa: E402

shape = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
save_tiny("generator", tiny_model(**shape, num_hidden_layers=1, tie_word_embeddings=True).bfloat16())
write_rows(Path("labels.jsonl"), learnable(12, 2))
write_rows(Path("problems.jsonl"), [{"question": f"What is {n} + 1?", "answer": n + 1} for n in range(2)])
common = ["model.name=./generator", "data.path=problems.jsonl", "prompt.system=null", "prompt.examples=[]"]
common += ["prompt.max_tokens=12", "prompt.max_step_tokens=6", "budget=24"]

main(["train-prm", *common, "labels.path=labels.jsonl", "output=head"])
main(["train-prm", *common, "labels.path=labels.jsonl", "verifier=prm", "train.max_steps=1", "output=prm"])
main(["quantize", *common, "verifier.uri=prm/model", "output=fp8"])
main(["evaluate", *common, "verifier.uri=head/model", "output=evaluation"])

engine, rows = Engine.load("./generator", Prompt()), list(read_labels(Path("labels.jsonl")))[:2]
scores = {
    name: [each.step_scores for each in score_solutions(load_verifier(f"{name}/model"), engine, rows)]
    for name in ("head", "prm", "fp8")
}
Path("scores.json").write_text(json.dumps(scores))
engine, problems = Engine(engine.generator, Prompt(max_tokens=6)), DataConfig("problems.jsonl").load("all")
sample_labels(
    engine, problems, Labelling(solutions=1), labelling_strategy(Sampling(), 0, Math(), (1,)), Path("labels.db")
)

jobs.save_job("nightly", compose_all(common)[0], None)
job = json.loads(job_file("nightly").read_text())
Path("nightly.json").write_text(json.dumps(job | {"folder": "."}))

os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{free_port()}"
(tracker := Tracker("0" * 32)).start("stored", "waiting", {"team": "a"}, {"budget": 24}, None)
tracker.log_metrics({"accuracy": 0.5})
tracker.log_files(Path("problems.jsonl"))
tracker.set_status("FINISHED")
shutil.copytree(store_folder() / "outbox", "outbox")

shutil.copytree(work, target, ignore=shutil.ignore_patterns("home", ".lock", "*.html", "*.png"))
