import pytest
from sharded_graphs import check_seed, interpreting

# Their arrays are so large that compiling is quicker than interpreting.
LARGE = (36, 37, 44, 52, 59, 64, 67, 70, 76, 82, 93, 95, 96)


@pytest.mark.parametrize("seed", [*range(12), *LARGE, 262])
def test_compiled_devices_give_the_unsharded_result(seed):
    check_seed(seed)


def test_interpreted_devices_give_the_unsharded_result_with_every_collective():
    seeds = [seed for seed in range(30, 100) if seed not in LARGE]
    with interpreting():
        kinds = {kind for seed in seeds for kind in check_seed(seed)}
    assert kinds >= {"all_reduce", "all_gather", "reduce_scatter", "all_to_all"}
