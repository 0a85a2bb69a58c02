import pytest
from random_schedules import check


@pytest.mark.parametrize("seed", range(40))
def test_each_step_is_refused_or_keeps_the_result(seed):
    check(seed)
