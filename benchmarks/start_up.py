"""From the start of a process to its first answer, with warm caches; and then the steady speed.

python benchmarks/start_up.py [MODEL ...] [--engines NAME,...] [--rounds N]
python benchmarks/start_up.py --generate [NAME_OR_FILE ...] [--precisions NAME,...]

`axloom-file` is exported at the example's sizes, as ONNX Runtime's model is. `axloom-free` leaves
the batch, and the length of a text, free. With `--generate`, the answer is a chat's first token.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from engines import empty_caches
from language_files import QUESTION, language_files
from model_suite import MODELS

import axloom
from axloom.cli.engines import OURS
from axloom.cli.racing import ReferenceAnswer, time_in_turns
from axloom.cli.subjects import Code
from axloom.options import PRECISIONS

_ARRAYS = "import numpy as np; arrays = list(np.load('arguments.npz').values())\n"
_FROM_FILE = "import axloom; answer = axloom.load('{}.axloom')(*arrays)"
PROGRAMS = {
    "axloom-file": _FROM_FILE.format("axloom-file"),
    "axloom-free": _FROM_FILE.format("axloom-free"),
    "onnxruntime": """
import onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = int(sys.argv[2])
session = ort.InferenceSession('model.onnx', options)
answer = session.run(None, {i.name: a for i, a in zip(session.get_inputs(), arrays)})[0]""",
    "inductor": """
import torch, model_suite
with torch.no_grad():
    model = torch.compile(model_suite.MODELS[sys.argv[1]]()[0], dynamic=False)
    answer = model(*map(torch.from_numpy, arrays)).numpy()""",
}
_ANSWER = "\nnp.save('answer.npy', answer); print('answered', flush=True)"
FIRST_TOKEN = f"""
import sys, time, axloom
reply = axloom.load(sys.argv[1]).stream({QUESTION}, max_new_tokens=8, do_sample=False)
next(reply)
print('answered', flush=True)
start = time.perf_counter()
assert ''.join(reply)
print(time.perf_counter() - start)
"""


def write_files(model, args, engines, folder):
    np.savez(folder / "arguments.npz", *args)
    axes = {0: "batch"} if args[0].is_floating_point() else {0: "batch", 1: "length"}
    free = {f"inputs.{number}": axes for number in range(len(args))}
    for engine, dynamic in (("axloom-file", None), ("axloom-free", free)):
        if engine in engines:
            axloom.export(model, *args, path=folder / f"{engine}.axloom", dynamic=dynamic)
    if "onnxruntime" in engines:
        path = folder / "model.onnx"
        torch.onnx.export(model, args, path, dynamo=True, external_data=False, verbose=False)


def seconds_to_answer(engine, name, want, folder):
    """The process's exit is not counted."""
    threads = str(torch.get_num_threads())
    source = f"import sys; {_ARRAYS}{PROGRAMS[engine]}{_ANSWER}"
    paths = filter(None, [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "OMP_NUM_THREADS": threads, "PYTHONPATH": os.pathsep.join(paths)}
    environment.update(HF_HUB_DISABLE_PROGRESS_BARS="1", AXLOOM_CACHE_DIR=str(folder / engine))
    command, start = [sys.executable, "-c", source, name, threads], time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        answered = any(line == b"answered\n" for line in process.stdout)
        taken = time.perf_counter() - start
    assert answered, f"{engine} failed"
    want.check(np.load(folder / "answer.npy"), engine)
    return taken


def steady_seconds(model, args, engines, folder):
    calls = {"axloom-frozen": OURS["axloom-frozen"].prepare(Code(model, args))}
    arrays = [arg.numpy() for arg in args]
    for engine in (each for each in engines if each.startswith("axloom")):
        loaded = axloom.load(folder / f"{engine}.axloom")
        calls[engine] = lambda loaded=loaded: loaded(*arrays)
    return time_in_turns(calls, rounds=10)


def measure(name, engines, rounds, folder):
    torch.compiler.reset()
    model, args = MODELS[name]()
    want = ReferenceAnswer("eager", model(*args))
    write_files(model, args, engines, folder)
    cold = {engine: seconds_to_answer(engine, name, want, folder) for engine in engines}
    runs = [{e: seconds_to_answer(e, name, want, folder) for e in engines} for _ in range(rounds)]
    steady = steady_seconds(model, args, engines, folder)
    print(f"\n{name:<16}{'cold start':>12}{'warm start':>12}{'steady':>12}")
    for engine in [*engines, "axloom-frozen"]:
        starts = (cold[engine], min(run[engine] for run in runs)) if engine in cold else ()
        cells = [f"{seconds:.2f} s" for seconds in starts] or ["", ""]
        cells.append(f"{steady[engine] * 1e3:.2f} ms" if engine in steady else "")
        print(f"{engine:<16}{''.join(f'{cell:>12}' for cell in cells)}", flush=True)


def seconds_to_first_token(path):
    """And those for the rest of a short reply, which would show a stall."""
    command, start = [sys.executable, "-c", FIRST_TOKEN, path], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"answered\n"
        return time.perf_counter() - start, float(process.stdout.read())


def measure_generation(names, precisions, rounds):
    """Each start is the quickest of `rounds`."""
    print(f"{'':<16}{'cold start':>12}{'7 more':>12}{'warm start':>12}{'7 more':>12}")
    for title, path in language_files(names, precisions):
        cold, warm = [], []
        for _ in range(rounds):
            with empty_caches():
                cold.append(seconds_to_first_token(path))
                warm.append(seconds_to_first_token(path))
        cells = "".join(f"{seconds:>10.2f} s" for seconds in (*min(cold), *min(warm)))
        print(f"{title:<16}{cells}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--generate", action="store_true")
    parser.add_argument("--precisions", default=",".join(PRECISIONS))
    parser.add_argument("--engines", default=",".join(PROGRAMS))
    parser.add_argument("--rounds", type=int, default=3)
    given = parser.parse_args()
    if given.generate:
        measure_generation(given.models, given.precisions.split(","), given.rounds)
        return
    transformers.logging.disable_progress_bar()
    for name in given.models or ["minilm_1x32", "resnet50_1x224"]:
        with empty_caches() as folder, torch.no_grad():
            measure(name, given.engines.split(","), given.rounds, Path(folder))


if __name__ == "__main__":
    main()
