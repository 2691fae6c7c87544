"""`bench`: runs the flow, and prints its rows."""

from branchwise.engine.errors import InputError
from branchwise.engine.models.checkpoint import read_config
from branchwise.flows.bench import bench_flow
from branchwise.flows.cli.invocation import Invocation
from branchwise.flows.config.settings import Settings
from branchwise.flows.process.console import print_table
from branchwise.flows.runs.prefect_api import connect

# The figures that are printed, where a row has them: their titles and formats.
_SHOWN = {
    "tokens_per_second": ("tokens/s", ".0f"),
    "share_of_engine": ("of the engine alone", ".1%"),
    "times_one_worker": ("times one worker", ".2f"),
    "limit": ("machine's limit", ".0f"),
    "seconds": ("seconds", ".2f"),
    "baseline_seconds": ("baseline's", ".2f"),
    "alone_seconds": ("small one alone", ".3f"),
    "beside_seconds": ("beside it", ".3f"),
    "slowdown": ("times slower", ".2f"),
    "speedup": ("branchwise is faster by", ".2f"),
    "speculation_gain": ("speculation is faster by", ".2f"),
    "prefill_seconds": ("prefill seconds", ".2f"),
    "prefill_speedup": ("and at prefill by", ".2f"),
    "peak_mib": ("peak MiB", ".0f"),
    "baseline_peak_mib": ("baseline's", ".0f"),
    "kv_tokens": ("KV slots", "d"),
    "generated_tokens": ("generated tokens", "d"),
    "computed_tokens": ("computed tokens", "d"),
    "scored_tokens": ("scored tokens", "d"),
    "peak_pages": ("peak pages", "d"),
    "distinct_tokens": ("distinct tokens", "d"),
    "slots_per_token": ("slots a token", ".2f"),
    "saving": ("unshared would need", ".1f"),
    "share": ("not in the model", ".1%"),
    "microseconds_per_node": ("microseconds a node", ".0f"),
    "microseconds_per_row": ("microseconds a row", ".1f"),
    "growth": ("times the first", ".2f"),
    "mean_rows": ("rows a pass", ".1f"),
    "fewer_passes": ("times fewer passes", ".2f"),
    "discarded_share": ("of the budget discarded", ".1%"),
    "kl": ("KL", ".4f"),
    "same_top_token": ("same top token", ".1%"),
}


def main(invocation: Invocation) -> None:
    for settings in invocation.jobs:
        _bench(settings)


def _bench(settings: Settings) -> None:
    if settings.layout.ranks > 1:
        raise InputError(
            "bench measures one rank, as its peers have. Leave tensor_parallel and pipeline_parallel at 1."
        )
    if settings.model.url:
        raise InputError("bench measures our own runtime. Leave out model.url.")
    read_config(settings.model.name)
    connect()
    run = bench_flow(settings)
    rows = run.summary["rows"]
    shown = [name for name in _SHOWN if any(name in row for row in rows)]
    print_table(
        ["system", "branches", "bits", *(_SHOWN[name][0] for name in shown)],
        [
            [
                row["system"] + (row["case"] and f" ({row['case']})"),
                *(str(row[name] or "") for name in ("branches", "weight_bits")),
                *(_cell(row, name) for name in shown),
            ]
            for row in rows
        ],
    )
    run.print_whereabouts()


def _cell(row: dict[str, float], name: str) -> str:
    if name not in row:
        return ""
    form, low, high = _SHOWN[name][1], row.get(f"{name}_low"), row.get(f"{name}_high")
    return format(row[name], form) + (f" ({low:{form}} to {high:{form}})" if low is not None and low != high else "")
