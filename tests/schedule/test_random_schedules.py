import pytest
from random_schedules import check

AUTOMATIC_IN_SEVERAL_NESTS = (2480, 7863)


@pytest.mark.parametrize("seed", [*range(20), *AUTOMATIC_IN_SEVERAL_NESTS])
def test_each_step_is_refused_or_keeps_the_result(seed):
    check(seed)
