"""The size of an exported file, and the memory of a process that has loaded and called it.

python benchmarks/resident_memory.py [MODEL ...] [--precisions NAME,...]
python benchmarks/resident_memory.py --generate [NAME_OR_FILE ...] [--precisions NAME,...]

The first process compiles the model, and the second finds it in the cache. It needs Linux.
With `--generate`, each replies to a message with 64 tokens, and still holds its key-value cache.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from engines import empty_caches
from language_files import QUESTION, language_files
from model_suite import MODELS

import axloom
from axloom.options import PRECISIONS

CALL = "model(*np.load('arguments.npz').values())"
REPLY = f"model.generate({QUESTION}, min_new_tokens=64, max_new_tokens=64)"
PROGRAM = """
import sys, axloom, numpy as np
model = axloom.load(sys.argv[1])
answer = eval(sys.argv[2])
status = dict(line.split(':') for line in open('/proc/self/status'))
print(*(int(status[key].split()[0]) << 10 for key in ('VmRSS', 'VmHWM')))
"""


def print_heading(name):
    titles = "file", "first", "its peak", "second", "its peak"
    print(f"{name + ', MiB':<24}" + "".join(f"{title:>10}" for title in titles))


def print_row(title, path, call):
    command, sizes = [sys.executable, "-c", PROGRAM, path, call], [path.stat().st_size]
    with empty_caches():
        for _ in range(2):
            sizes += map(int, subprocess.check_output(command, cwd=path.parent).split())
    print(f"{title:<24}" + "".join(f"{size >> 20:>10}" for size in sizes), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*")
    parser.add_argument("--generate", action="store_true")
    parser.add_argument("--precisions", default=",".join(PRECISIONS))
    given = parser.parse_args()
    precisions = given.precisions.split(",")
    if given.generate:
        print_heading("generation")
        for title, path in language_files(given.models, precisions):
            print_row(title, path, REPLY)
        return
    for name in given.models or ["bert_1x128"]:
        model, args = MODELS[name]()
        print_heading(name)
        for precision in precisions:
            with empty_caches() as folder, torch.no_grad():
                np.savez(Path(folder, "arguments.npz"), *args)
                axloom.export(model, *args, path=Path(folder, "model.axloom"), precision=precision)
                print_row(precision, Path(folder, "model.axloom"), CALL)


if __name__ == "__main__":
    main()
