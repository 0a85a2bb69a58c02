import pytest
from random_programs import check


@pytest.mark.filterwarnings("ignore:var.*degrees of freedom")
@pytest.mark.parametrize("seed", range(150))
def test_agrees_with_eager(seed):
    assert check(seed) >= 1
