from axloom.costs import PARALLEL_WORK
from axloom.runtime.cpu.launcher import Team, Wait, deal
from axloom.runtime.program import KernelLaunch

SMALL, LARGE = PARALLEL_WORK // 4, 100 * PARALLEL_WORK


def dealt(kernels, threads):
    """Each kernel is (independent, tail), with an amount of work standing for each cluster."""
    launches = [KernelLaunch(*kernel) for kernel in kernels]
    work = [amount for launch in launches for amount in launch.nests]
    return deal(launches, work, [amount >= PARALLEL_WORK for amount in work], threads)


def test_small_clusters_are_laid_end_to_end_across_the_threads():
    teams = dealt([((SMALL,) * 8, ())], threads=4)
    assert teams == [Team(1, first, Wait.NOTHING) for first in (0, 0, 1, 1, 2, 2, 3, 3)]


def test_small_kernels_stay_on_one_thread_with_no_barrier():
    assert set(dealt([((SMALL,), (SMALL,))] * 3, threads=4)) == {Team(1, 0, Wait.NOTHING)}


def test_the_last_thread_runs_the_tail_and_the_next_kernel_waits():
    teams = dealt([((LARGE,), (SMALL, SMALL)), ((SMALL,), ())], threads=4)
    waits = Wait.NOTHING, Wait.LAST_TO_ARRIVE, Wait.SAME_THREAD, Wait.BARRIER
    assert tuple(team.wait for team in teams) == waits


def test_a_tail_that_turns_out_large_is_shared_after_a_barrier():
    assert dealt([((LARGE,), (LARGE,))], threads=4)[1] == Team(4, 0, Wait.BARRIER)


def test_work_that_only_one_thread_can_do_stays_on_the_caller():
    launches = [KernelLaunch((LARGE,)), KernelLaunch((SMALL, LARGE))]
    assert set(deal(launches, [LARGE, SMALL, LARGE], [False] * 3, 4)) == {Team(1, 0, Wait.NOTHING)}
