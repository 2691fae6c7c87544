"""`bench`: decoding speed and KV memory, beside transformers in the same run."""

from dataclasses import asdict
from typing import Any

from prefect import flow

from branchwise.engine.evaluation.benchmark import Measurement, benchmark
from branchwise.engine.files import write_json
from branchwise.engine.runtime.checkpoint import read_config
from branchwise.flows.console import print_table, showing_progress
from branchwise.flows.orchestration import connect, stage
from branchwise.flows.runs import FORMAT_VERSION, Run, open_run
from branchwise.flows.settings import Settings


def main(settings: Settings) -> None:
    read_config(settings.model.name)
    connect()
    run = bench_flow(settings)
    print_table(
        ["branches", "branchwise tokens/s", "transformers tokens/s", "ratio", "KV, of unshared"],
        [
            [str(row["branches"]), *map(_rate, row["systems"]), f"{row['speedup']:.1f}x", f"{row['kv_ratio']:.1%}"]
            for row in run.summary["comparisons"]
        ],
    )
    run.print_whereabouts()


@flow(name="bench", validate_parameters=False)
def bench_flow(settings: Settings) -> Run:
    with open_run("bench", f"{settings.workload} on {settings.model_name}", settings) as run:
        if not run.finished:
            publish(run, measure(settings))
    return run


@stage
def measure(settings: Settings) -> list[Measurement]:
    with showing_progress("Timing rounds") as progress:
        return benchmark(settings.model, settings.kv, settings.sampling, settings.bench, progress)


@stage
def publish(run: Run, rows: list[Measurement]) -> None:
    write_json(run.folder / "bench.json", [{"format_version": FORMAT_VERSION, **asdict(row)} for row in rows])
    run.tracker.log_files(run.folder / "bench.json")
    comparisons = []
    for ours, theirs in zip(rows[::2], rows[1::2], strict=True):
        rates = {f"{row.system}_tokens_per_second": row.tokens_per_second for row in (ours, theirs)}
        speedup, kv_ratio = ours.tokens_per_second / theirs.tokens_per_second, ours.kv_tokens / theirs.kv_tokens
        ratios = {"speedup": speedup, "kv_ratio": kv_ratio}
        run.tracker.log_metrics(rates | ratios, step=ours.branches)
        comparisons.append({"branches": ours.branches, **ratios, "systems": [asdict(ours), asdict(theirs)]})
    run.finish({"comparisons": comparisons})


def _rate(row: dict[str, Any]) -> str:
    return f"{row['tokens_per_second']:.0f} ({row['slowest']:.0f} to {row['fastest']:.0f})"
