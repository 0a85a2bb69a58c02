"""Gives a test's `case` argument each line of the file that its module names as `CASE_FILE`."""

import json
from pathlib import Path

import pytest

CASE_FILES = (
    "fusion.jsonl",
    "inlining.jsonl",
    "spmd_rules.jsonl",
    "propagation.jsonl",
    "loop_axis_groups.jsonl",
)


def case_folder(config):
    given = config.getoption("--cases")
    return Path(__file__).parent if given is None else config.invocation_params.dir / given


def pytest_configure(config):
    folder = case_folder(config)
    if not folder.is_dir():
        raise pytest.UsageError(f"--cases: {folder} is not a folder")
    if not any((folder / name).is_file() for name in CASE_FILES):
        raise pytest.UsageError(f"--cases: {folder} holds none of {', '.join(CASE_FILES)}")


def pytest_generate_tests(metafunc):
    if "case" not in metafunc.fixturenames:
        return
    path = case_folder(metafunc.config) / metafunc.module.CASE_FILE
    if path.is_file():
        cases = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
        if not cases:
            pytest.fail(f"{path} holds no case", pytrace=False)
        metafunc.parametrize("case", cases, ids=[case.get("name") or case["id"] for case in cases])
    else:
        absent = pytest.param(None, marks=pytest.mark.skip(reason=f"there is no {path}"))
        metafunc.parametrize("case", [absent], ids=["absent"])
