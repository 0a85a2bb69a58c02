"""How collectives through shared memory fail. The ranks' scenarios check their values."""

import multiprocessing
import os
import stat

import numpy as np
import pytest

from axloom import costs
from axloom.errors import RankError
from axloom.sharding import shared_memory
from axloom.sharding.shared_memory import SharedMemory

pytestmark = [
    pytest.mark.skipif(not shared_memory.machine(), reason="it takes Linux"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]


@pytest.fixture
def beside():
    """Gives the first rank's end, once the second has begun to run `peer` on its own."""
    context, (descriptor, address) = multiprocessing.get_context("fork"), shared_memory.create(2)
    ready, peers = context.Event(), []

    def second(peer):
        memory = SharedMemory(shared_memory.opened(address), 1, 2, 60)
        ready.set()
        peer(memory)

    def start(peer, timeout_seconds=60):
        first = SharedMemory(descriptor, 0, 2, timeout_seconds)
        peers.append(context.Process(target=second, args=[peer]))
        peers[0].start()
        assert ready.wait(60)
        return first

    yield start
    peers[0].kill()
    peers[0].join()
    os.close(descriptor)


def all_reduce(memory, length=3 * costs.SHARED_SLOT_BYTES // 4):
    total = np.empty(length, np.float32)
    memory.run("all_reduce", [np.ones(length, np.float32)], [total])
    return total


def idle(_):
    multiprocessing.Event().wait(60)


def test_a_peer_dies_in_the_middle_of_a_collective(beside):
    def dying(memory):
        all_reduce(memory)
        shared_memory._add = lambda *_: os._exit(1)
        all_reduce(memory)

    memory = beside(dying)
    assert (all_reduce(memory) == 2).all()
    with pytest.raises(RankError, match="has died"):
        all_reduce(memory)
    with pytest.raises(RankError, match="left unfinished"):
        all_reduce(memory)


def test_a_peer_is_interrupted_and_lives_on(beside):
    def interrupt(*_):
        raise KeyboardInterrupt

    def interrupted(memory):
        shared_memory._add = interrupt
        with pytest.raises(KeyboardInterrupt):
            all_reduce(memory)
        idle(memory)

    with pytest.raises(RankError, match="left a collective unfinished"):
        all_reduce(beside(interrupted))


def test_a_peer_never_comes(beside):
    with pytest.raises(RankError, match=r"has not answered for 0\.2 s"):
        all_reduce(beside(idle, timeout_seconds=0.2))


def test_a_peer_is_in_another_collective(beside):
    def other(memory):
        with pytest.raises(RankError):
            all_reduce(memory, 5)

    with pytest.raises(RankError, match="different collectives"):
        all_reduce(beside(other), 4)


def test_the_memory_has_no_name_and_is_private():
    descriptor, address = shared_memory.create(2)
    status = os.fstat(descriptor)
    assert (status.st_nlink, stat.S_IMODE(status.st_mode)) == (0, 0o600)
    with pytest.raises(OSError, match="another file"):
        shared_memory.opened(address._replace(name="axloom-of-another-job"))
    os.close(descriptor)
