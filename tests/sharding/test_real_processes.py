"""Two and four real processes over loopback. Starting them is slow, so each runs many scenarios."""

import subprocess
import sys
from pathlib import Path

import pytest
from numpy_harness import python_environment

SCENARIOS = {
    2: ["tensor_parallel", "data_parallel", "save_checkpoint", "dropout", "disagreement",
        "one_rank_has_a_bad_index", "every_collective", "among_other_tools",
        "an_earlier_optimiser", "an_earlier_reference_to_a_cut_buffer", "one_rank_is_warm",
        "in_int8", "complex_numbers",
        "both_links", "over_gloo", "accumulation"],
    4: ["load_checkpoint", "two_by_two", "every_collective", "ranks_in_another_order",
        "both_links", "fsdp", "every_group_has_the_timeout", "a_rank_dies"],
}  # fmt: skip


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [str(Path(__file__).with_name("rank_scenarios.py")), str(folder)]
    command += [f"{world}:{','.join(names)}" for world, names in SCENARIOS.items()]
    run = subprocess.run(
        command, env=python_environment(), capture_output=True, text=True, timeout=600
    )
    return folder, run.stderr


@pytest.mark.parametrize(
    ("world", "scenario"), [(world, name) for world, names in SCENARIOS.items() for name in names]
)
def test_every_rank_finishes(runs, world, scenario):
    folder, output = runs
    assert len(list(folder.glob(f"{scenario}-{world}-*"))) == world, output
