"""How soon a second process gives its first answer, against Dynamo alone (`backend="eager"`).

python benchmarks/second_process.py [call] [precompiled] [reply] [--model bert_1x128] [--rounds 3]

Each figure is from a new process, and runs from `torch.compile` to the answer. It includes
importing axloom, and leaves out importing PyTorch and loading the weights. The first process of
each measure starts with empty caches and fills them.
"""

import argparse
import contextlib
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 32


@contextlib.contextmanager
def timed():
    """Gives a list, which ends up holding the wall-clock and CPU seconds."""
    clocks = time.perf_counter, time.process_time
    seconds = [clock() for clock in clocks]
    yield seconds
    seconds[:] = [clock() - start for clock, start in zip(clocks, seconds)]


def libraries():
    import torch
    import torch._dynamo
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_grad_enabled(False)
    return torch, transformers


def loaded(name):
    from model_suite import MODELS

    torch, _ = libraries()
    return torch, *MODELS[name]()


def call(backend, name, folder):
    torch, model, args = loaded(name)
    with timed() as seconds:
        result = torch.compile(model, backend=backend)(*args)
    torch.testing.assert_close(result, model(*args), rtol=1e-3, atol=1e-3)
    return seconds


def saveable(guards):
    """Which guards PyTorch can save. Its own filter leaves in some on the identity of objects."""
    from torch._dynamo.guards import CheckFunctionManager

    unsaveable = set(CheckFunctionManager.UNSUPPORTED_SERIALIZATION_GUARD_TYPES)
    return [
        not each.is_global and unsaveable.isdisjoint([each.guard_type, *each.derived_guard_types])
        for each in guards
    ]


def precompiled(backend, name, folder):
    if backend == "eager":
        return call(backend, name, folder)
    torch, model, args = loaded(name)
    path, forward = Path(folder, "model.bin"), type(model).forward
    with timed() as seconds:
        if path.exists():
            with path.open("rb") as file:
                compiled = torch.compiler.load_compiled_function(file)
        else:
            options = {"guard_filter_fn": saveable}
            compiled = torch.compile(forward, backend=backend, fullgraph=True, options=options)
            compiled = compiled.aot_compile(((model, *args), {}))
            compiled.save_compiled_function(str(path))
        result = compiled(model, *args)
    torch.testing.assert_close(result, model(*args), rtol=1e-3, atol=1e-3)
    return seconds


def reply(backend, name, folder):
    torch, transformers = libraries()
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL)
    prompt = tokenizer("The history of the printing press begins", return_tensors="pt")
    settings = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    with timed() as seconds:
        model.forward = torch.compile(model.forward, backend=backend)
        model.generate(**prompt, **settings)
    return seconds


MEASURES = {measure.__name__: measure for measure in (call, precompiled, reply)}


def in_a_new_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def compare(measure, name, rounds):
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=f"{folder}/a", AXLOOM_CACHE_DIR=f"{folder}/b")
        cold = in_a_new_process(measure, "axloom", name, folder)
        runs = {"axloom": [], "eager": []}
        for backend in [*runs] * rounds:
            runs[backend].append(in_a_new_process(measure, backend, name, folder))
    for k, clock in enumerate(("wall-clock", "CPU")):
        warm, eager = (min(run[k] for run in each) for each in runs.values())
        print(
            f"{measure.__name__}, {CHAT_MODEL if measure is reply else name}, {clock} s: "
            f"first process {cold[k]:.2f}, second {warm:.2f}, "
            f'backend="eager" {eager:.2f} ({warm / eager:.2f} times as long)',
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=list(MEASURES), help=", ".join(MEASURES))
    parser.add_argument("--model", default="bert_1x128", help="one of model_suite.py")
    parser.add_argument("--rounds", type=int, default=3, help="the quickest of these counts")
    options = parser.parse_args()
    if unknown := set(options.measures) - MEASURES.keys():
        parser.error(f"unknown: {', '.join(unknown)}")
    for name in options.measures:
        compare(MEASURES[name], options.model, options.rounds)


if __name__ == "__main__":
    main()
