from random_nests import check


def test_compaction_keeps_the_values_of_random_nests():
    seen = check(range(200, 300))
    assert {"dropped", "shrunk or folded", "packed", "in place", "shared"} <= seen.keys()
