"""Steps of one token, whose checks are made for many tokens at once."""

import itertools

import numpy as np
import pytest
import torch
from tiny_generators import exported

from axloom import costs
from axloom.errors import LimitError
from axloom.language.steps import Steps
from axloom.shipping.limits import Limits
from axloom.shipping.source import ModelFile

IDS = np.arange(2 * 60).reshape(2, 60) * 7 % 90 + 6


def test_tokens_are_right_across_growth_padding_and_a_crop(monkeypatch):
    monkeypatch.setattr(costs, "LEAST_SPARE_TOKENS", 11)
    model, path = exported("decoder")
    mask = np.ones_like(IDS)
    mask[1, :3] = mask[0, 40] = 0
    given = IDS, mask, (mask.cumsum(1) - 1) * mask
    ids, visible, positions = map(torch.from_numpy, given)
    wanted = model(ids, attention_mask=visible, position_ids=positions).logits.detach().numpy()
    sequences = Steps(ModelFile(path), Limits()).start(2)
    sequences.extend(IDS[:, :5], mask[:, :5])
    sequences.extend(IDS[:, 5:20], 0 * mask[:, 5:20])
    assert sequences.crop(5)
    for n in range(5, 60):
        logits = sequences.extend(IDS[:, n : n + 1], mask[:, n : n + 1] if n == 40 else None)
        np.testing.assert_allclose(logits[mask[:, n] == 1], wanted[mask[:, n] == 1, n], atol=1e-3)


def test_a_limit_stops_the_same_token_as_if_each_were_checked():
    steps, token = Steps(ModelFile(exported("decoder")[1]), Limits()), IDS[:, :1]
    steps.start(2).extend(token)
    plans = next(p for p in steps._plans.values() if p.variant.sizes["length"].most == 1)
    (runner,) = plans.runners.values()
    values = plans.form.values({"batch": 2, "total": 30, plans.form.free[-1]: 160})
    steps.limits = Limits(max_steps=runner.entry.conditions.work_at(values))
    for mask in (None, np.ones((2, 1), bool)):
        sequences = steps.start(2)
        with pytest.raises(LimitError):
            for _ in itertools.count():
                sequences.extend(token, mask)
        assert sequences.length == 30
