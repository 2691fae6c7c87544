import pytest
import torch

from branchwise.kernels import fp8, reference
from branchwise.kernels.gpu import attention, rope
from branchwise.kernels.operations import CAUSAL, AttentionOptions
from branchwise.kernels.plan import AttentionPlan, Segment
from support.attention import random_forest, random_pool

pytestmark = pytest.mark.gpu

# A rounding of the weights and one of the result, for results up to 4.
TOLERANCES = {torch.float16: 2e-3, torch.bfloat16: 1.6e-2}
SHAPES = pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size", "dtype"),
    [
        (2, 2, 256, 32, torch.float16),
        (9, 3, 64, 16, torch.bfloat16),
        (8, 2, 128, 16, torch.bfloat16),
        (14, 2, 64, 4, torch.float16),
        (8, 1, 128, 8, torch.bfloat16),
        (3, 1, 96, 64, torch.float16),
        (48, 1, 64, 128, torch.float16),
    ],
    ids=str,
)


def pool_on(device, dtype, *shape):
    return [part.to(device, dtype) for part in random_pool(*shape)]


def assert_attends_as_the_reference(runs, heads, keys, values, sharpness=3, options=CAUSAL):
    plan, dtype = AttentionPlan.of(runs, keys.device), torch.bfloat16 if keys.dtype == fp8.E4M3 else keys.dtype
    queries = (torch.randn(len(plan.positions), heads, keys.shape[2]) * sharpness).to(keys.device, dtype)
    expected = reference.attend(queries.float(), keys, values, plan, options)
    found = attention.attend(queries, keys, values, plan, options)
    assert found.dtype == dtype
    torch.testing.assert_close(found.float(), expected, atol=TOLERANCES[dtype], rtol=0)


@SHAPES
def test_attention_on_random_trees_equals_the_reference(device, heads, kv_heads, head_dim, page_size, dtype):
    runs = sorted(random_forest(heads, page_size))[: 3 if heads > 16 else None]
    assert_attends_as_the_reference(runs, heads, *pool_on(device, dtype, kv_heads, head_dim, page_size))


@pytest.mark.parametrize(("window", "soft_cap", "sinks"), [(1, None, False), (150, None, True), (20, 3.0, False)])
def test_a_scale_a_window_a_soft_cap_and_sinks_act_as_in_the_reference(device, window, soft_cap, sinks):
    runs = [Segment(range(19), 270, 20), Segment([*range(15), 30], 243, 1), Segment([*range(9), 31], 150, 2)]
    options = AttentionOptions(0.1, window, soft_cap, torch.tensor([-9.0, 2, 6, 30], device=device) if sinks else None)
    assert_attends_as_the_reference(runs, 4, *pool_on(device, torch.float16, 1, 80, 16), options=options)


@pytest.mark.parametrize("as_bytes", [False, True])
def test_an_fp8_pool_holds_the_references_bits_and_is_read_back(device, monkeypatch, as_bytes):
    if not (as_bytes or device.type == "cpu" or fp8.is_native(device)):
        pytest.skip("this GPU has no e4m3 type")
    monkeypatch.setattr(fp8, "is_native", lambda device: not as_bytes)
    every = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    every = every[(every.abs() > 2**-12) & (every.abs() < 2**12)].to(device)  # each tie, subnormal and overflow
    new = every.repeat(2)[: 32 * 2 * 96].view(32, 2, 96)
    plan = AttentionPlan.of([Segment([4, 1, 2], 9, 32)], device)
    found, expected = (pool_on(device, fp8.E4M3, 2, 96, 16) for _ in range(2))
    rope.store(new, new.flip(0), *found, plan)
    reference.store(new, new.flip(0), *expected, plan)
    torch.testing.assert_close(*([part.view(torch.uint8) for part in pool] for pool in (found, expected)))
    assert_attends_as_the_reference([Segment([5, 6], 20, 2), Segment([5, 7], 31, 1)], 4, *found)


def test_rows_may_come_in_any_order(device):
    assert_attends_as_the_reference(random_forest(0, 8), 4, *pool_on(device, torch.float16, 1, 64, 8))


def test_a_prefill_that_spans_tiles_and_splits_is_causal(device):
    pages = torch.randperm(400).tolist()
    # The first rows see nothing of the split that starts at 256, and the second branch forks in the first one's past.
    runs = [Segment(pages[:19], 250, 40), Segment(pages[:8] + pages[30:80], 920, 1)]
    assert_attends_as_the_reference(runs, 4, *pool_on(device, torch.float16, 1, 64, 16))


def test_a_row_merges_the_parts_of_a_deep_tree(device):
    runs = [Segment([*range(depth), 100 + depth], 4 * depth + depth % 4, 1) for depth in range(11, -1, -1)]
    assert_attends_as_the_reference(runs, 2, *pool_on(device, torch.float16, 1, 64, 4))


@pytest.mark.parametrize("sharpness", [0, 300])
def test_even_and_extreme_scores_stay_finite(device, sharpness):
    runs = [Segment([0, 1], 16, 2), Segment([0, 2], 31, 1), Segment([3], 0, 2)]
    assert_attends_as_the_reference(runs, 4, *pool_on(device, torch.float16, 2, 64, 16), sharpness)


def test_pages_outside_the_plan_and_unused_slots_are_not_read(device):
    keys, values = pool_on(device, torch.float16, 1, 64, 16)
    for part in (keys, values):
        part[0], part[4:] = torch.nan, torch.nan
    keys[2:4, :, :, 5:] = values[2:4, :, 5:] = torch.nan
    assert_attends_as_the_reference([Segment([1, 2], 20, 1), Segment([3], 4, 1)], 2, keys, values)


@SHAPES
def test_the_fused_rotation_and_write_equals_the_reference(device, heads, kv_heads, head_dim, page_size, dtype):
    plan = AttentionPlan.of([Segment([3, 1], page_size - 2, 5), Segment([2], 0, 2)], device)
    qkv, angles = torch.randn(7, heads + 2 * kv_heads, head_dim).to(device, dtype), torch.randn(7, head_dim // 2)
    cos, sin = angles.cos().to(device), angles.sin().to(device)
    results = []
    for backend in (rope, reference):
        keys, values = (part[:5] for part in pool_on(device, dtype, kv_heads, head_dim, page_size))
        results.append((backend.rope_store(qkv, cos, sin, keys, values, plan), keys, values))
    torch.testing.assert_close(*results)


def test_pages_beyond_32_bit_offsets_are_written_and_read(device):
    page = 2**31 // (16 * 64) + 1
    pool = torch.empty(page + 2, 16 * 64, dtype=torch.float16, device=device)  # on a CPU, untouched memory is free
    pool[page:] = 0
    keys, values = pool[:-1].view(-1, 1, 64, 16), pool[1:].view(-1, 1, 16, 64)
    plan, qkv = AttentionPlan.of([Segment([page], 0, 3)], device), torch.randn(3, 4, 64).to(pool)
    cos = torch.ones(3, 32, device=device)
    rope.rope_store(qkv, cos, cos * 0, keys, values, plan)
    assert torch.equal(torch.stack([keys[page, 0].T[:3], values[page, 0, :3]], 1), qkv[:, 2:])
    assert_attends_as_the_reference([Segment([page], 0, 3)], 2, keys, values)
