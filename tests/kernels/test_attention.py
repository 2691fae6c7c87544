import pytest
import torch

from branchwise.kernels import cpu, reference
from branchwise.kernels.operations import CAUSAL, AttentionOptions
from branchwise.kernels.plan import AttentionPlan, Segment
from support.attention import flat_attention, random_forest, random_pool

CPU = torch.device("cpu")
SINKS = torch.tensor([-3.0, 0.0, 2.0, 5.0, 1.0, 200.0])
ALL_OPTIONS = AttentionOptions(scale=0.2, window=21, soft_cap=3.0, sinks=SINKS)


@pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "cpu"])
@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "page_size"),
    [(9, 3, 64, 16), (2, 2, 128, 32), (9, 3, 64, 4), (7, 1, 48, 12), (4, 1, 24, 5)],
)
@pytest.mark.parametrize("seed", range(3))
def test_tree_attention_equals_attention_on_each_flat_path(backend, heads, kv_heads, head_dim, page_size, seed):
    runs = random_forest(seed, page_size)
    runs = sorted(runs) if seed else runs  # any order is correct
    keys, values = random_pool(kv_heads, head_dim, page_size)
    queries = torch.randn(sum(run.size for run in runs), heads, head_dim)
    found = backend.attend(queries, keys, values, AttentionPlan.of(runs, CPU))
    torch.testing.assert_close(found, flat_attention(queries, keys, values, runs), atol=2e-5, rtol=0)


@pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "cpu"])
@pytest.mark.parametrize(("head_dim", "page_size"), [(80, 16), (96, 4), (256, 16), (24, 5)])
@pytest.mark.parametrize(
    "options",
    [
        AttentionOptions(scale=1 / 64),
        *(AttentionOptions(window=size) for size in (1, 16, 33)),
        AttentionOptions(soft_cap=50.0),
        AttentionOptions(sinks=SINKS),
        ALL_OPTIONS,
    ],
)
def test_attention_takes_a_scale_a_window_a_soft_cap_and_sinks(backend, head_dim, page_size, options):
    runs = sorted(random_forest(2, page_size))
    keys, values = random_pool(2, head_dim, page_size)
    queries = torch.randn(sum(run.size for run in runs), 6, head_dim)
    found = backend.attend(queries, keys, values, AttentionPlan.of(runs, CPU), options)
    torch.testing.assert_close(found, flat_attention(queries, keys, values, runs, options), atol=3e-5, rtol=0)


def test_a_shared_run_of_pages_belongs_to_one_group():
    plan = AttentionPlan.of([Segment([0, 1, 2], 40, 1), Segment([0, 1, 3], 40, 1), Segment([0, 4], 20, 2)], CPU)
    groups = {tuple(group.pages.tolist()): (group.rows.start, group.rows.stop) for group in plan.groups}
    assert groups == {(0,): (0, 4), (1,): (0, 2), (2,): (0, 1), (3,): (1, 2), (4,): (2, 4)}


@pytest.mark.parametrize("options", [CAUSAL, ALL_OPTIONS])
def test_the_cpu_gives_a_row_the_same_bits_alone_and_in_a_batch(options):
    runs = sorted(random_forest(1, 16))
    keys, values = random_pool(3, 64, 16)
    queries = torch.randn(sum(run.size for run in runs), 6, 64)
    parts = zip(queries.split([run.size for run in runs]), runs, strict=True)
    alone = [cpu.attend(rows, keys, values, AttentionPlan.of([run], CPU), options) for rows, run in parts]
    assert torch.equal(cpu.attend(queries, keys, values, AttentionPlan.of(runs, CPU), options), torch.cat(alone))


def test_the_fused_rotation_and_write_equals_the_reference():
    plan = AttentionPlan.of([Segment([3, 1], 14, 5), Segment([2], 0, 3)], CPU)
    qkv, angles = torch.randn(8, 6 + 2 * 2, 32), torch.randn(8, 16)
    results = []
    for backend in (reference, cpu):
        keys, values = random_pool(2, 32, 16)
        results.append((backend.rope_store(qkv.clone(), angles.cos(), angles.sin(), keys, values, plan), keys, values))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "cpu"])
def test_storing_writes_each_row_to_its_slot_and_nothing_else(backend):
    plan = AttentionPlan.of([Segment([3, 1], 15, 2), Segment([2], 0, 1)], CPU)
    keys, values = random_pool(2, 32, 16)
    new, expected = torch.randn(2, 2, 3, 32).transpose(1, 2), (keys.clone(), values.clone())
    for row, (page, slot) in enumerate([(3, 15), (1, 0), (2, 0)]):
        expected[0][page, :, :, slot], expected[1][page, :, slot] = new[:, row]
    backend.store(*new, keys, values, plan)
    torch.testing.assert_close((keys, values), expected, atol=0, rtol=0)


@pytest.mark.parametrize("backend", [reference, cpu], ids=["reference", "cpu"])
@pytest.mark.parametrize(("head_dim", "page_size"), [(64, 16), (48, 4), (24, 5)])
def test_16_bit_pages_give_what_fp32_pages_of_the_same_numbers_do(backend, head_dim, page_size):
    runs = sorted(random_forest(1, page_size))
    plan, rows = AttentionPlan.of(runs, CPU), sum(run.size for run in runs)
    narrow = [part.half() for part in random_pool(2, head_dim, page_size)]
    wide = [part.float() for part in narrow]
    qkv, angles = torch.randn(rows, 4 + 2 * 2, head_dim), torch.randn(rows, head_dim // 2)
    for pool in (wide, narrow):
        queries = backend.rope_store(qkv.clone(), angles.cos(), angles.sin(), *pool, plan)
    torch.testing.assert_close(narrow, [part.half() for part in wide])
    expected = flat_attention(queries, *(part.float() for part in narrow), runs)
    torch.testing.assert_close(backend.attend(queries, *narrow, plan), expected, atol=2e-5, rtol=0)
