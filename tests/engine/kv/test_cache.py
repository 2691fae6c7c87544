import pytest
import torch

from branchwise.engine import InputError, KVConfig
from branchwise.engine.kv import TreeCache
from branchwise.engine.kv.store import KVShape, KVStore


def grow(cache, branch, tokens):
    cache.append(branch, tokens)
    return cache.reserve(branch, branch.pending)


def rooted(length, pages=16):
    cache = TreeCache(pages)
    root = cache.add([])
    grow(cache, root, range(length))
    return cache, root


def test_a_fork_takes_no_page():
    cache, root = rooted(40)
    assert [cache.fork(root).pages for _ in range(50)] == [root.pages] * 50
    assert cache.used_pages == 3


def test_a_full_shared_page_is_never_copied():
    cache, root = rooted(16)
    child = cache.fork(root)
    assert grow(cache, child, [1]).copy is None
    assert (child.pages[0], cache.used_pages) == (root.pages[0], 2)


@pytest.mark.parametrize("count", [1, 6, 30])
def test_one_child_writes_on_in_a_shared_partial_page_and_the_others_copy_it_once(count):
    cache, root = rooted(10)
    first, child = cache.fork(root), cache.fork(root)
    assert (grow(cache, first, [7]).copy, first.pages) == (None, root.pages)
    assert grow(cache, child, range(count)).copy == (root.pages[0], child.pages[0])
    assert child.pages[0] != root.pages[0]
    assert grow(cache, child, [1]).copy is None


def test_an_append_that_needs_three_pages_of_two_changes_nothing():
    cache, root = rooted(10, pages=3)
    grow(cache, cache.fork(root), [7])
    child = cache.fork(root)
    before = cache.pool.references[:]
    assert grow(cache, child, range(30)) is None
    assert (cache.pool.references, child.pages, child.length) == (before, root.pages, 10)


def test_a_page_that_is_written_over_leaves_the_prefix_index():
    cache, root = rooted(10)
    grow(cache, child := cache.fork(root), range(10, 16))
    cache.prune(child)
    assert grow(cache, root, [99]).copy is None
    cache.reuse(later := cache.add(range(17)), 16)
    assert later.pages == []


def test_pruning_frees_a_subtree_at_once():
    cache, root = rooted(16)
    grow(cache, child := cache.fork(root), range(20))
    grow(cache, grandchild := cache.fork(child), range(20))
    cache.prune(child)
    assert (cache.used_pages, grandchild.pruned) == (1, True)
    with pytest.raises(ValueError, match="pruned"):
        cache.fork(grandchild)


def test_trees_share_full_pages_only_after_the_same_prefix():
    cache, root = rooted(40)
    same, other = cache.add([*range(36), 99]), cache.add([99, *range(1, 40)])
    cache.reuse(same, 37)
    cache.reuse(other, 40)
    assert (same.pages, other.pages) == (root.pages[:2], [])


def test_leaves_are_evicted_before_their_ancestors_and_keep_their_tokens():
    cache, root = rooted(16)
    grow(cache, child := cache.fork(root), range(5))
    assert cache.coldest() is child
    cache.evict(child)
    assert (cache.coldest(), child.pending, child.pruned) == (root, 21, False)


def test_the_peak_is_compared_with_unshared_branches():
    cache, root = rooted(32)
    for token in range(4):
        grow(cache, cache.fork(root), [token])
    assert (cache.peak_pages, cache.unshared_at_peak) == (2 + 4, 4 * 3)


def test_a_pool_too_small_for_one_path_names_the_size_needed():
    TreeCache(3).admit(48)
    with pytest.raises(InputError, match=r"kv\.pages=4"):
        TreeCache(3).admit(49)


def test_a_page_can_be_the_target_of_one_copy_and_the_source_of_another():
    store = KVStore(KVShape(2, 1, 4, torch.float32), pages=3)
    for page in range(3):
        store.keys[1][page] = store.values[0][page] = page
    store.copy([(0, 1), (1, 2)])
    assert [pages.flatten(1).mean(1).tolist() for pages in (store.keys[1], store.values[0])] == [[0, 0, 1]] * 2


def test_the_pool_is_sized_by_kv_heads_and_dtype():
    shape = KVShape(layers=80, kv_heads=8, head_dim=128, dtype=torch.bfloat16)
    assert shape.bytes_per_token == 327_680
    assert KVConfig(memory_gb=10).pool_pages(shape, torch.device("cpu")) == 2048
