"""The other fuzzers' programs, under a search whose prices are noise: any candidate must be right.

python tests/sharding/test_random_searches.py FIRST_SEED COUNT
"""

import contextlib
import random
import sys
import traceback
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import test_random_cuts
import test_sharded_gradients

from axloom import pipeline
from axloom.sharding.annotations import Goal
from axloom.sharding.prediction import Predictor, Prices
from axloom.sharding.search import revision

sys.path.insert(0, str(Path(__file__).parents[1] / "random_graphs"))
import sharded_graphs


@contextlib.contextmanager
def searching_at_random(seed):
    rng, shard = random.Random(seed), pipeline.shard
    goal = Goal(is_automatic=True, memory=rng.choice((None, None, 1)), must_fit=False)
    prices = Prices(collective=rng.choice((0.01, 0.1, 0.5)))
    with (
        mock.patch.object(pipeline, "shard", lambda request: shard(replace(request, goal=goal))),
        mock.patch.object(revision, "SECONDS", prices),
        mock.patch.object(Predictor, "run", lambda *_: rng.random()),
        mock.patch("axloom.explanation.plan.Plan._overview", {}),
        mock.patch("axloom.costs.SEARCH_DETOURS", 20),
    ):
        yield


def check_seed(seed):
    """Only the gradients are compiled, and they take the longest."""
    is_compiled = seed % 16 == 15
    fuzzer = test_sharded_gradients if is_compiled else (sharded_graphs, test_random_cuts)[seed % 2]
    running = contextlib.nullcontext() if is_compiled else sharded_graphs.interpreting()
    with searching_at_random(seed), running:
        fuzzer.check_seed(seed)


@pytest.mark.parametrize("seed", range(10))
def test_whatever_the_search_chooses_is_right(seed):
    check_seed(seed)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failed = []
    for number in range(first, first + count):
        try:
            check_seed(number)
        except Exception:
            failed.append(number)
            traceback.print_exc(limit=-3)
    print(f"{count - len(failed)} agreed, and these failed: {failed}")
    raise SystemExit(bool(failed))
