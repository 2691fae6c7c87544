from collections import Counter

from branchwise.engine.serving.router import Router


def test_prompts_follow_their_prefix_and_others_go_to_the_least_loaded():
    router, manuals = Router(), ["x" * 600, "y" * 600]
    assert router.choose(manuals[0] + "First?", {"a": 0, "b": 0}) == "a"
    assert router.choose(manuals[1] + "First?", {"a": 1, "b": 0}) == "b"
    assert [router.choose(manual + "Next?", {"a": 2, "b": 3}) for manual in manuals] == ["a", "b"]
    assert router.choose("x" * 100, {"a": 3, "b": 2}) == "b"
    assert router.choose(manuals[0], {"b": 9}) == "b"


def test_one_popular_prefix_is_spread_over_the_replicas():
    router, loads = Router(), Counter(dict.fromkeys("abcd", 0))
    for number in range(100):
        loads[router.choose("x" * 600 + str(number), loads)] += 1
    assert max(loads.values()) <= 32
