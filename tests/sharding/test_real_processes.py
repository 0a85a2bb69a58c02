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
        "in_int8", "ctrl_c", "two_threads", "saved_tensors_come_back_changed",
        "complex_numbers",
        "search_scenarios.searched_for_training",
        "both_links", "over_gloo", "accumulation", "accumulation_in_other_dtypes",
        "size_scenarios.accumulating_on_own_lengths",
        "user_scenarios.saving_and_loading", "user_scenarios.submodules_and_methods",
        "user_scenarios.graph_breaks", "user_scenarios.a_later_graph_break",
        "user_scenarios.ways_to_read_values", "user_scenarios.weights_in_segments",
        "user_scenarios.writes_to_weights", "user_scenarios.new_data",
        "user_scenarios.a_trainer_that_is_imported_later",
        "cut_scenarios.experts", "cut_scenarios.halos", "size_scenarios.one_rank_traces_again"],
    4: ["load_checkpoint", "two_by_two", "every_collective", "ranks_in_another_order",
        "both_links", "every_group_has_the_timeout",
        "user_scenarios.segments_on_another_mesh", "a_rank_dies"],
}  # fmt: skip


def torchrun(script, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [str(Path(__file__).parent / script), *map(str, arguments)]
    return subprocess.run(
        command, env=python_environment(), capture_output=True, text=True, timeout=600
    )


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    worlds = (f"{world}:{','.join(names)}" for world, names in SCENARIOS.items())
    return folder, torchrun("rank_scenarios.py", folder, *worlds).stderr


@pytest.mark.parametrize(
    ("world", "scenario"), [(world, name) for world, names in SCENARIOS.items() for name in names]
)
def test_every_rank_finishes(runs, world, scenario):
    folder, output = runs
    assert len(list(folder.glob(f"{scenario}-{world}-*"))) == world, output


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "scenario"),
    [
        (2, "fine_tuning"),
        (2, "with_a_model_dim"),
        (2, "with_a_data_dim"),
        (2, "with_fsdp"),
        (2, "with_experts"),
        (4, "with_both_dims"),
    ],
)
def test_trainer_follows_one_process(tmp_path, world, scenario):
    run = torchrun("rank_scenarios.py", tmp_path, f"{world}:trainer_scenarios.{scenario}")
    assert len(list(tmp_path.glob(f"*.{scenario}-{world}-*"))) == world, run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "scenario"), [(2, "on_a_simulated_gpu"), (4, "fsdp"), (4, "fused_weights_accumulate")]
)
def test_fsdp_follows_one_process(tmp_path, world, scenario):
    run = torchrun("rank_scenarios.py", tmp_path, f"{world}:{scenario}")
    assert len(list(tmp_path.glob(f"{scenario}-{world}-*"))) == world, run.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("world", "names"),
    [
        (2, "changing_sizes generating generating_with_gpt2 generating_with_t5"),
        (2, "llama_on_own_lengths bert_on_own_lengths t5_on_own_lengths"),
        (2, "counts_over_own_lengths along_own_lengths own_lengths_that_have_no_meaning"),
        (4, "own_lengths_on_two_dims"),
    ],
)
def test_sizes_may_change_and_differ(tmp_path, world, names):
    scenarios = [f"size_scenarios.{name}" for name in names.split()]
    run = torchrun("rank_scenarios.py", tmp_path, f"{world}:{','.join(scenarios)}")
    assert len(list(tmp_path.glob("size_scenarios.*"))) == world * len(scenarios), run.stderr


@pytest.mark.slow
@pytest.mark.parametrize("scenario", ["searched_for_serving", "sequence_parallel"])
def test_a_searched_plan_follows_one_process(tmp_path, scenario):
    run = torchrun("rank_scenarios.py", tmp_path, f"2:search_scenarios.{scenario}")
    assert len(list(tmp_path.glob(f"*.{scenario}-2-*"))) == 2, run.stderr


@pytest.mark.slow
def test_the_fine_tuning_example_learns_to_count(tmp_path):
    run = torchrun("../../examples/fine_tune.py", tmp_path)
    assert f"generated: {list(range(10, 21))}" in run.stdout, run.stdout + run.stderr
    assert (tmp_path / "model.safetensors").exists()
