"""Which threads run each cluster of a segment, and what they wait for, at given sizes."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from axloom.costs import PARALLEL_WORK
from axloom.ir.work import serial_allowance
from axloom.runtime.cpu.plan import Segment


class Entry(enum.IntEnum):
    FREE = 0
    BARRIER = 1
    LAST_TO_ARRIVE = 2
    """Every thread reports that it has come this far, and only the last goes in."""
    SAME_THREAD = 3
    """For the thread that was the last to arrive."""


class Team(NamedTuple):
    """The fields of a step in `launcher.ll`, after its code and arguments."""

    size: int
    first: int
    entry: Entry


def deal(
    segment: Segment, work: Sequence[int], is_parallel: Sequence[bool], threads: int
) -> list[Team]:
    """`work` and `is_parallel` follow the segment's clusters, as does the result."""
    teams: list[Team] = []
    had_company = False

    def side_by_side(count: int) -> None:
        """No barrier is needed while the first thread works alone."""
        nonlocal had_company
        span = slice(len(teams), len(teams) + count)
        shares = list(_shares(work[span], is_parallel[span], threads))
        has_company = any(share != (1, 0) for share in shares)
        entry = Entry.BARRIER if teams and (had_company or has_company) else Entry.FREE
        teams.extend(Team(*share, Entry.FREE if n else entry) for n, share in enumerate(shares))
        had_company = has_company

    for kernel in segment.kernels:
        shared = sum(work[len(teams) : len(teams) + len(kernel.independent)])
        allowance = serial_allowance(shared, threads)
        if kernel.independent:
            side_by_side(len(kernel.independent))
        # A tail was small at the example sizes, but need not be at these.
        is_small = sum(work[len(teams) : len(teams) + len(kernel.tail)]) <= allowance
        for position in range(len(kernel.tail)):
            if had_company and is_small:
                teams.append(Team(1, 0, Entry.SAME_THREAD if position else Entry.LAST_TO_ARRIVE))
            elif is_small:
                teams.append(Team(1, 0, Entry.FREE))
            else:
                side_by_side(1)
    return teams


def _shares(
    work: Sequence[int], is_parallel: Sequence[bool], threads: int
) -> Iterator[tuple[int, int]]:
    """(how many threads, the first), with the clusters' work laid end to end across the threads."""
    total, done = sum(work), 0
    everyone = _worth_waking(total, threads)
    for amount, may_share in zip(work, is_parallel):
        size = _worth_waking(amount, threads) if may_share else 1
        middle = (2 * done + amount) * everyone // max(2 * total, 1)
        yield size, min(max(middle - size // 2, 0), everyone - size)
        done += amount


def _worth_waking(work: int, threads: int) -> int:
    return max(min(2 * work // PARALLEL_WORK, threads), 1)
