"""The size of an exported file, and the memory of a process that has loaded and called it.

python benchmarks/resident_memory.py [MODEL ...] [--precisions NAME,...]

The first process compiles the model, and the second finds it in the cache. It needs Linux.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
import torch
from engines import empty_caches
from model_suite import MODELS

import axloom
from axloom.options import PRECISIONS

PROGRAM = """
import axloom, numpy as np
model = axloom.load('model.axloom')
answer = model(*np.load('arguments.npz').values())
status = dict(line.split(':') for line in open('/proc/self/status'))
print(*(int(status[key].split()[0]) << 10 for key in ('VmRSS', 'VmHWM')))
"""


def resident_and_peak(folder):
    command = [sys.executable, "-c", PROGRAM]
    return map(int, subprocess.check_output(command, cwd=folder).split())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["bert_1x128"])
    parser.add_argument("--precisions", default=",".join(PRECISIONS))
    given = parser.parse_args()
    for name in given.models:
        model, args = MODELS[name]()
        titles = "file", "first", "its peak", "second", "its peak"
        print(f"{name + ', MiB':<24}" + "".join(f"{title:>10}" for title in titles))
        for precision in given.precisions.split(","):
            with empty_caches() as folder, torch.no_grad():
                path = Path(folder, "model.axloom")
                np.savez(Path(folder, "arguments.npz"), *args)
                axloom.export(model, *args, path=path, precision=precision)
                sizes = path.stat().st_size, *resident_and_peak(folder), *resident_and_peak(folder)
            print(f"{precision:<24}" + "".join(f"{size >> 20:>10}" for size in sizes), flush=True)


if __name__ == "__main__":
    main()
