from axloom.costs import PARALLEL_WORK
from axloom.ir.kernel import Kernel
from axloom.runtime.cpu.plan import Segment
from axloom.runtime.cpu.teams import Entry, Team, deal

SMALL, LARGE = PARALLEL_WORK // 4, 100 * PARALLEL_WORK


def dealt(kernels, threads):
    """Each kernel is (independent, tail), with an amount of work standing for each cluster."""
    segment = Segment(tuple(Kernel(*kernel) for kernel in kernels))
    work = segment.clusters
    return deal(segment, work, [amount >= PARALLEL_WORK for amount in work], threads)


def test_small_clusters_are_laid_end_to_end_across_the_threads():
    teams = dealt([((SMALL,) * 8, ())], threads=4)
    assert teams == [Team(1, first, Entry.FREE) for first in (0, 0, 1, 1, 2, 2, 3, 3)]


def test_small_kernels_stay_on_one_thread_with_no_barrier():
    assert set(dealt([((SMALL,), (SMALL,))] * 3, threads=4)) == {Team(1, 0, Entry.FREE)}


def test_the_last_thread_runs_the_tail_and_the_next_kernel_waits():
    teams = dealt([((LARGE,), (SMALL, SMALL)), ((SMALL,), ())], threads=4)
    entries = Entry.FREE, Entry.LAST_TO_ARRIVE, Entry.SAME_THREAD, Entry.BARRIER
    assert tuple(team.entry for team in teams) == entries


def test_a_tail_that_turns_out_large_is_shared_after_a_barrier():
    assert dealt([((LARGE,), (LARGE,))], threads=4)[1] == Team(4, 0, Entry.BARRIER)
