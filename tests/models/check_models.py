"""Checks on pretrained and full-size models: `make models`, or `make models CHECKS="t5-small"`.

Each runs in a process of its own under `strict`, prints what it measured, and fails on a miss.
"""

import subprocess
import sys

import torch
import transformers as hf
from architectures import FULL, pretrained
from model_runs import errors, generated

CAUSAL = {"distilgpt2": "distilbert/distilgpt2", "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
PROMPT = "The history of the printing press begins"


def check_inference(name):
    ours, eagers = errors(*FULL[name]())
    return f"error against float64 {ours:.1e}, eager's {eagers:.1e}", ours <= 4 * eagers


def check_generation(name, cache):
    model = pretrained(hf.AutoModelForCausalLM, CAUSAL[name])
    prompt = hf.AutoTokenizer.from_pretrained(CAUSAL[name])(PROMPT, return_tensors="pt")
    expected, actual, compilations = generated(model, prompt, 64, cache)
    same = int((expected == actual).sum())
    return (
        f"{same} of 64 tokens are eager's, {compilations} compilations",
        same == 64 and compilations <= 3,
    )


CHECKS = {
    **{name: (check_inference, name) for name in FULL},
    **{
        f"{name}-{cache}-cache": (check_generation, name, cache)
        for name in CAUSAL
        for cache in ("default", "static")
    },
}


def main(names):
    if unknown := set(names) - CHECKS.keys():
        sys.exit(f"unknown: {', '.join(unknown)}; the checks are {', '.join(CHECKS)}")
    if len(names) != 1:
        runs = [subprocess.run([sys.executable, __file__, name]) for name in names or CHECKS]
        return any(run.returncode for run in runs)
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    torch.manual_seed(0)
    check, *arguments = CHECKS[names[0]]
    measured, passed = check(*arguments)
    print(f"{'ok  ' if passed else 'MISS'} {names[0]}: {measured}", flush=True)
    return not passed


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
