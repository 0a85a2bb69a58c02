import json
import subprocess
import sys
from pathlib import Path

CASE = {"name": "mine", "inputs": {"x": [8]}, "program": "out = (x + 1,)", "kernels": 1}


def run_cases(folder):
    command = [sys.executable, "-m", "pytest", "tests/conformance", "--cases", str(folder)]
    command += ["-k", "2cores", "-rA", "-p", "no:cacheprovider"]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def test_another_folder_replaces_the_cases_and_a_count_can_fail(tmp_path):
    cases = [CASE, {**CASE, "name": "impossible", "kernels": 0}]
    (tmp_path / "fusion.jsonl").write_text("\n".join(map(json.dumps, cases)))
    status, output = run_cases(tmp_path)
    assert status == 1
    assert "1 failed, 3 passed" in output
    assert all("impossible" in line for line in output.splitlines() if line.startswith("FAILED"))


def test_a_folder_without_cases_is_an_error(tmp_path):
    for folder, message in ((tmp_path, "holds none of"), (tmp_path / "gone", "is not a folder")):
        status, output = run_cases(folder)
        assert status != 0
        assert message in output
