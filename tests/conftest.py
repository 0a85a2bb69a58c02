import functools
import gc
import sys

import pytest
from idle_work import collect_seldom, skip_dynamos_logs

from axloom import pipeline
from axloom.runtime.cache import cache_key


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        metavar="DIR",
        help="run the conformance case files in this folder, not those in tests/conformance",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left to `make test-slow`")
    config.addinivalue_line("markers", "slow_when(**parameters): slow with one of these values")
    collect_seldom()


def pytest_itemcollected(item):
    for mark in item.iter_markers("slow_when"):
        if any(item.callspec.params[name] in values for name, values in mark.kwargs.items()):
            item.add_marker("slow")


def pytest_collection_finish():
    if "torch" in sys.modules:
        skip_dynamos_logs()


@pytest.fixture(autouse=True, scope="module")
def frozen_heap():
    """A collection walks only what this file's tests have made, and frees nothing older."""
    if "torch._dynamo" in sys.modules:
        sys.modules["torch"].compiler.reset()
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("cache")
        patch.setenv("AXLOOM_CACHE_DIR", str(folder))
        yield folder
    # pytest's filter for the warning misses subprocesses, and tests that catch warnings.
    assert not list(folder.glob("failure-*.py")), "the compiler failed: run these to see how"


@pytest.fixture(autouse=True)
def own_programs(request, monkeypatch):
    """Tests share machine code but not whole programs, which would skip the passes under test."""
    monkeypatch.setattr(pipeline, "cache_key", functools.partial(cache_key, request.node.nodeid))


@pytest.fixture
def fresh_torch():
    """No compiled frames and no gradients; threads and dynamic sources are put back."""
    import torch

    torch.compiler.reset()
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    with torch.no_grad(), torch.compiler.config.patch(dynamic_sources=""):
        yield
    torch.set_num_threads(threads)
