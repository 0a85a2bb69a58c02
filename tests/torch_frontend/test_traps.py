import pytest
import traps

CASES = {name.removeprefix("case_"): case for name, case in vars(traps).items() if "case_" in name}


@pytest.mark.parametrize("name", [name for name in CASES if not name.endswith("_raises")])
def test_agrees_with_eager(compiler, name):
    fn, make_args = CASES[name]()
    compiler.check_calls(fn, [make_args])


@pytest.mark.parametrize("name", [name for name in CASES if name.endswith("_raises")])
def test_raises_what_eager_raises(compiler, name):
    fn, make_args = CASES[name]()
    with pytest.raises((IndexError, RuntimeError)) as eager:
        fn(*make_args())
    with pytest.raises(eager.type, match=r"range|division"):
        compiler.compile(fn)(*make_args())
