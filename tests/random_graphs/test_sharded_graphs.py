import pytest
from sharded_graphs import check_seed, interpreting


@pytest.mark.parametrize("seed", [*range(24), 262])
def test_compiled_devices_give_the_unsharded_result(seed):
    check_seed(seed)


def test_interpreted_devices_give_the_unsharded_result_with_every_collective():
    with interpreting():
        kinds = {kind for seed in range(30, 100) for kind in check_seed(seed)}
    assert kinds >= {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}
