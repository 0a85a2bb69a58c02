"""Checks that need pretrained models or new virtual environments.

python tests/shipping/check_shipping.py [models] [embeddings] [wheel] [git]

models      MiniLM and ResNet-50 give eager's answers in an environment that has no PyTorch.
embeddings  There, with the `text` extra, `encode` gives sentence-transformers' embeddings.
wheel       A wheel built from the checkout runs `axloom bench` elsewhere.
git         So does `pip install "axloom[torch] @ git+file://..."`, of the last commit.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
MINILM, RESNET = "sentence-transformers/all-MiniLM-L6-v2", "microsoft/resnet-50"
SENTENCES = [
    ["A compiler turns a model into machine code."],
    ["The cat sat on the mat.", "Where is the nearest railway station?", "Yes."],
    [f"Sentence {k} is {'very ' * 6 * k}long." for k in range(16)],
]
SERVICE = """
import importlib.util, sys
import axloom, numpy as np

assert importlib.util.find_spec("torch") is None
model = axloom.load(sys.argv[1])
for name in sys.argv[2:]:
    np.savez(f"{name}.out", **model(**np.load(name)))
"""
ENCODER = """
import importlib.util, json, sys
import axloom

assert not any(map(importlib.util.find_spec, ["torch", "transformers"]))
print(json.dumps(axloom.load(sys.argv[1]).encode(sys.argv[2:]).tolist()))
"""
NUMPY_MODEL = """
import numpy as np

def build():
    return lambda x: np.exp(x - x.max(-1, keepdims=True)).sum(-1), (np.eye(256),)
"""
TORCH_MODEL = """
import torch

def build():
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()), (torch.randn(32, 64),)
"""


def run(*command, folder):
    """Away from the checkout, so that only what is installed can be imported."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def installed(requirement, folder):
    """The `bin` folder of a new environment."""
    venv.create(folder / "venv", with_pip=True)
    programs = folder / "venv" / "bin"
    run(
        programs / "pip", "install", "-q", "--disable-pip-version-check", requirement, folder=folder
    )
    return programs


def built_wheel(folder):
    copy = folder / "checkout"
    shutil.copytree(ROOT, copy, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    run(sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", copy, folder=folder)
    shutil.rmtree(copy)
    return next(folder.glob("axloom-*.whl"))


def pictures(count):
    """A photograph that comes with Matplotlib, turned further each time."""
    from matplotlib import cbook
    from PIL import Image

    photograph = Image.open(cbook.get_sample_data("grace_hopper.jpg")).resize((224, 224))
    pixels = np.stack([photograph.rotate(30 * k) for k in range(count)]) / 255
    scaled = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return scaled.transpose(0, 3, 1, 2).astype(np.float32)


def models(folder):
    import torch
    import transformers as hf

    import axloom

    programs = installed(built_wheel(folder), folder)
    tokenizer = hf.AutoTokenizer.from_pretrained(MINILM)
    texts = [dict(tokenizer(each, padding=True, return_tensors="pt")) for each in SENTENCES]
    images = [{"pixel_values": torch.from_numpy(pictures(count))} for count in (1, 3)]
    for model, calls, axes in (
        (hf.AutoModel.from_pretrained(MINILM), texts, {0: "batch", 1: "length"}),
        (hf.AutoModelForImageClassification.from_pretrained(RESNET), images, {0: "batch"}),
    ):
        path, names = folder / "model.axloom", [f"call{k}.npz" for k in range(len(calls))]
        dynamic = dict.fromkeys(calls[0], axes)
        axloom.export(model.eval(), kwargs=calls[0], path=path, dynamic=dynamic)
        for name, call in zip(names, calls):
            np.savez(folder / name, **call)
        run(programs / "python", "-c", SERVICE, path, *names, folder=folder)
        for name, call in zip(names, calls):
            with torch.no_grad():
                wanted, got = model(**call), np.load(folder / f"{name}.out.npz")
            assert list(got) == list(wanted)
            for key, want in wanted.items():
                error = np.abs(got[key] - want.numpy()).max() / want.abs().max().item()
                print(
                    f"{model.name_or_path} {key}{list(want.shape)}: off by {error:.1e} of its range"
                )
                assert error < 2e-5


def embeddings(folder):
    from sentence_transformers import SentenceTransformer

    programs, path = installed(f"{built_wheel(folder)}[text]", folder), folder / "model.axloom"
    texts = [*(text for each in SENTENCES for text in each), "", "Far too long. " * 100]
    wanted = SentenceTransformer(MINILM, device="cpu").encode(texts)
    for precision, most in (("float32", 1e-5), ("int8", 0.1)):
        export = "-m", "axloom", "export", MINILM, "-o", path, "--precision", precision
        subprocess.run([sys.executable, *export], check=True)
        got = json.loads(run(programs / "python", "-c", ENCODER, path, *texts, folder=folder))
        error = np.linalg.norm(got - wanted, axis=1).max()
        print(f"{MINILM} in {precision}: the worst embedding is off by {error:.1e} of its length")
        assert error < most


def bench(programs, source, folder):
    (folder / "model.py").write_text(source)
    figures = json.loads(
        run(programs / "axloom", "bench", "model.py:build", "--json", folder=folder)
    )
    print(figures)
    assert figures["seconds"]["axloom"] > 0 and figures["errors"]["axloom"] < 1e-5


def wheel(folder):
    bench(installed(built_wheel(folder), folder), NUMPY_MODEL, folder)


def git(folder):
    """The pip that comes with Python 3.11 refuses a Git URL without a host."""
    requirement = f"axloom[torch] @ git+file://localhost{ROOT.as_posix()}"
    bench(installed(requirement, folder), TORCH_MODEL, folder)


if __name__ == "__main__":
    checks = {check.__name__: check for check in (models, embeddings, wheel, git)}
    for name in sys.argv[1:] or checks:
        with tempfile.TemporaryDirectory() as temporary:
            checks[name](Path(temporary))
        print(f"{name}: passed", flush=True)
