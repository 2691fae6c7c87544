"""Calls the launchers with tensors that hold no data, so Triton compiles just what it would for the engine.

Reading such a tensor raises, so these tests also hold that no launcher copies anything back from the device.
"""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from branchwise.kernels import fp8
from branchwise.kernels.gpu import attention, rope, rowwise, sampling
from branchwise.kernels.operations import AttentionOptions
from branchwise.kernels.plan import AttentionPlan, Segment
from support.attention import random_forest

META = torch.device("meta")
# sm_86 and sm_89 have the lowest limit for a block from sm_80 on. Two blocks should fit on an H100's multiprocessor.
SHARED_BYTES = {80: 99 * 1024, 90: 113 * 1024}


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiler(request, monkeypatch):
    """Turns each launch into a compilation for one architecture, and collects the distinct binaries."""
    compiler = SimpleNamespace(architecture=request.param, binaries={})
    driver = SimpleNamespace(
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )

    def compile_only(kernel, *arguments, run=triton.JITFunction.run, **options):
        binary = run(kernel, *arguments, **options | {"warmup": True})
        compiler.binaries[binary.hash] = binary

    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    monkeypatch.setattr(fp8, "is_native", lambda device: request.param >= 89)
    return compiler


def assert_all_fit(binaries, folder):
    for binary in binaries.values():
        (cubin := folder / "kernel.cubin").write_bytes(binary.asm["cubin"])
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        usage = {name: int(size) for name, size in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
        print(binary.name, usage, f"shared: {binary.metadata.shared}")
        assert usage["STACK"] == usage["LOCAL"] == 0, f"{binary.name} spills"
        assert binary.metadata.shared <= SHARED_BYTES[binary.metadata.target.arch]


def assert_prefetches(binary):
    """In each of its two loops, the wait for a step's keys and values leaves later steps' copies in flight."""
    loops = re.findall(r"^( +)\S+ = scf\.for (.*?)^\1}", binary.asm["ttgir"], re.DOTALL | re.MULTILINE)
    in_flight = [[int(count) for count in re.findall(r"async_wait .*num = (\d+)", body)] for _, body in loops]
    print("copies in flight:", in_flight)
    assert len(in_flight) == 2
    assert all(counts and min(counts) >= 2 for counts in in_flight)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size", "dtype", "variant"),
    [
        (9, 3, 64, 16, torch.bfloat16, "window, cap and sinks"),
        (32, 8, 128, 16, torch.bfloat16, "plain"),
        (32, 8, 128, 16, torch.bfloat16, "fp8"),
        (28, 4, 128, 4, torch.float16, "plain"),
        (32, 32, 96, 32, torch.float16, "plain"),
        (8, 4, 256, 16, torch.bfloat16, "window, cap and sinks"),
    ],
    ids=str,
)
def test_paged_kernels_compile_once_for_all_batches_prefetch_and_do_not_spill(
    compiler, tmp_path, heads, kv_heads, head_dim, page_size, dtype, variant
):
    keys = torch.empty(400, kv_heads, head_dim, page_size, dtype=fp8.E4M3 if variant == "fp8" else dtype, device=META)
    options = (
        AttentionOptions(0.1, 128, 50, torch.empty(heads, device=META)) if "cap" in variant else AttentionOptions()
    )
    values = keys.view(400, kv_heads, page_size, head_dim)
    # Unless told not to, Triton compiles anew for an integer that is 1 or a multiple of 16.
    for runs in ([Segment([0], 0, 1)], [Segment(range(16), 0, 16)], sorted(random_forest(0, page_size))):
        plan = AttentionPlan.of(runs, META)
        qkv = keys.new_empty(len(plan.positions), heads + 2 * kv_heads, head_dim, dtype=dtype)
        cos = torch.empty(len(qkv), head_dim // 2, device=META)
        attention.attend(rope.rope_store(qkv, cos, cos, keys, values, plan), keys, values, plan, options)
        rope.store(*[qkv[:, :kv_heads].clone()] * 2, keys, values, plan)
    assert len(compiler.binaries) == 6
    assert_all_fit(compiler.binaries, tmp_path)
    assert_prefetches(*(binary for binary in compiler.binaries.values() if binary.name == "_attend_parts"))


@pytest.mark.parametrize(("width", "dtype"), [(576, torch.float16), (14336, torch.bfloat16)], ids=str)
def test_row_kernels_compile_once_for_all_batches_and_do_not_spill(compiler, tmp_path, width, dtype):
    for rows in (1, 16, 23):
        x = torch.empty(rows, width, dtype=dtype, device=META)
        rowwise.rms_norm(x, x[0], 1e-5)
        rowwise.add_rms_norm(x, x, x[0], 1e-5)
        rowwise.silu_mul(x.repeat(1, 2))
        if compiler.architecture >= 89:
            rowwise.quantize_rows(x)
    assert len(compiler.binaries) == (4 if compiler.architecture >= 89 else 3)
    assert_all_fit(compiler.binaries, tmp_path)


def test_the_sampler_compiles_once_for_all_settings_and_does_not_spill(compiler, tmp_path):
    for rows, *settings in [(1, 0, None, 1), (16, 0.7, 16, 1.0), (23, 1, None, 0.9)]:
        logits = torch.empty(rows, 152064, dtype=torch.bfloat16, device=META)
        sampling.sample(logits, torch.empty(rows, dtype=torch.int64, device=META), *settings)
    assert len(compiler.binaries) == 2
    assert_all_fit(compiler.binaries, tmp_path)
