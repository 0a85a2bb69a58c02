"""Races `encode` against ONNX Runtime and OpenVINO in float32, from English texts to embeddings.

python benchmarks/embeddings.py [--model NAME] [--precisions int8,float32]

The peers run the same modules, from ONNX, and get axloom's tokenizer and its batches.
"""

import argparse
import os
import random
import re
import tempfile
import warnings
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from model_suite import MINILM
from sentence_transformers import SentenceTransformer

import axloom
from axloom.cli.engines import onnxruntime_session, openvino_request
from axloom.cli.racing import time_in_turns
from axloom.language.embeddings import INPUTS, Embedder
from axloom.shipping import container


def workloads():
    """The prose of Python's language reference."""
    blocks = (" ".join(b.split()) for text in topics.values() for b in text.split("\n\n"))
    paragraphs = sorted({b for b in blocks if re.fullmatch(r"[A-Z][^>|=]*\.", b)})
    sentences = sorted({s for each in paragraphs for s in re.split(r"(?<=\.) (?=[A-Z])", each)})
    draw = random.Random(0)
    return {
        "1 query": ["How do I reset my password?"],
        "16 sentences": draw.sample(sentences, 16),
        "256 sentences": draw.sample(sentences, 256),
        "32 paragraphs": draw.sample([each for each in paragraphs if len(each) > 500], 32),
    }


def peers(pipeline, documents, path):
    class Embedding(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.pipeline, self.training = pipeline, False

        def forward(self, *arrays):
            return self.pipeline(dict(zip(names, arrays)))["sentence_embedding"]

    example = pipeline.preprocess(["One text.", "And a longer one."])
    names = [name for name in INPUTS if name in example]
    if not os.path.exists(path):
        arrays, free = (
            tuple(example[n] for n in names),
            dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC),
        )
        settings = {"input_names": names, "dynamic_shapes": ((free,) * len(names),)}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(Embedding(), arrays, path, dynamo=True, verbose=False, **settings)
    session, request = onnxruntime_session(path), openvino_request(path)
    runs = {
        "onnxruntime": lambda arrays: session.run(None, dict(zip(names, arrays)))[0],
        "openvino": lambda arrays: request.infer(arrays, share_inputs=True, share_outputs=True)[0],
    }
    embedders = {name: Embedder(documents, names, run) for name, run in runs.items()}
    return {name: lambda texts, e=e: e.embed(texts, "")[0] for name, e in embedders.items()}


def race(pipeline, engines, rounds=5):
    """Each cell has milliseconds, and the worst cosine with sentence-transformers' embeddings."""
    ours = [name for name in engines if name.startswith("axloom")]
    print(f"| | {' | '.join(engines)} | {' | '.join(f'{name}, x best peer' for name in ours)} |")
    print("|---|" + "--:|" * (len(engines) + len(ours)))
    for workload, texts in workloads().items():
        wanted, cosines = pipeline.encode(texts, normalize_embeddings=True), {}
        for name, encode in engines.items():
            got = encode(texts)
            cosines[name] = ((got * wanted).sum(1) / np.linalg.norm(got, axis=1)).min()
            assert cosines[name] > 0.9, f"{name} gives other embeddings"
        calls = {name: lambda e=encode, t=texts: e(t) for name, encode in engines.items()}
        seconds = time_in_turns(calls, rounds)
        best = min(time for name, time in seconds.items() if name not in ours)
        cells = [f"{seconds[name] * 1e3:.2f} ({cosines[name]:.4f})" for name in engines]
        cells += (f"{best / seconds[name]:.2f}" for name in ours)
        print(f"| {workload} | {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MINILM)
    parser.add_argument("--precisions", default="float32,int8")
    given = parser.parse_args()
    warnings.simplefilter("ignore", axloom.errors.TruncationWarning)
    pipeline, ours = SentenceTransformer(given.model, device="cpu"), {}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.axloom")
        for precision in given.precisions.split(","):
            axloom.export(pipeline, path=path, precision=precision)
            ours[f"axloom-{precision}"] = axloom.load(path).encode
        theirs = peers(pipeline, container.read(path).documents, f"{folder}/model.onnx")
        race(pipeline, theirs | ours)


if __name__ == "__main__":
    main()
