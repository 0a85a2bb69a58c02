"""Judging a random operator, whose numbers need not be eager's."""

import math

import torch
from op_judging import real
from op_runs import in_eager, observe

_DRAWS = 100
# Two samples of one distribution are this far apart once in ten million times.
_MOST_DISTANCE = math.sqrt(math.log(2e7) / _DRAWS)


def random_complaints(program, sample, labels):
    """These results must follow the seed, and be distributed as eager's are."""
    eager = in_eager(sample.function)
    ours = [observe(program, [sample], seed=seed)[0] for seed in range(_DRAWS)]
    theirs = [observe(eager, [sample], seed=_DRAWS + seed)[0] for seed in range(_DRAWS)]
    (again,) = observe(program, [sample], seed=0)
    found = {}
    for label in labels:
        got, want = (torch.stack([real(r[label]).flatten() for r in rs]) for rs in (ours, theirs))
        if not torch.allclose(real(again[label]).flatten(), got[0], 0, 0, equal_nan=True):
            found[label, "seed"] = "one seed gives two results"
        slack = _rounding(again[label].dtype) * want.nan_to_num(0, 0, 0).abs().mean()
        for name, statistic in _STATISTICS.items():
            distance = _distance(statistic(got), statistic(want), slack)
            if distance > _MOST_DISTANCE:
                found[label, "distribution"] = f"that of {name} is {distance:.2f} from eager's"
    return found


def _rounding(dtype):
    """Generous, since a discrete distribution with its values moved at all is far away."""
    return (
        max(4 * torch.finfo(dtype).eps, 1e-4) if dtype.is_floating_point or dtype.is_complex else 0
    )


_STATISTICS = {
    "the first element": lambda draws: draws[:, 0],
    "the last element": lambda draws: draws[:, -1],
    "the least": lambda draws: draws.amin(1),
    "the greatest": lambda draws: draws.amax(1),
    "the mean": lambda draws: draws.mean(1),
    "the spread": lambda draws: draws.std(1, correction=0),
    "the step between neighbours": lambda draws: (draws - draws.roll(1, 1)).abs().mean(1),
}


def _distance(a, b, slack):
    """Kolmogorov and Smirnov's, between values that may each be off by `slack`."""
    a, b = (values.nan_to_num(math.inf).sort().values for values in (a, b))
    ranks = torch.arange(1, len(a) + 1)
    leads = (ranks - torch.searchsorted(y, x + slack, right=True) for x, y in ((a, b), (b, a)))
    return max(lead.max().item() for lead in leads) / len(a)
