"""Reading and rewriting an exported file from the manual's description, with its checksums."""

import hashlib
import json
import zlib
from pathlib import Path

import numpy as np
import safetensors.numpy

VERSION_1 = Path(__file__).with_name("version_1.axloom")


def opened(path):
    """The file's JSON texts, parsed, and its tensors."""
    with safetensors.safe_open(path, "numpy") as file:
        metadata, names = file.metadata(), file.keys()
        tensors = {name: file.get_tensor(name) for name in names}
    graphs = sum(key.startswith("axloom.graph.") for key in metadata)
    keys = ["interface", "weights", *(f"graph.{number}" for number in range(graphs))]
    keys += sorted(key[len("axloom.") :] for key in metadata if key.startswith("axloom.document."))
    return {key: json.loads(metadata[f"axloom.{key}"]) for key in keys}, tensors


def seal(path, parts, tensors, version="1"):
    texts = {f"axloom.{key}": json.dumps(part) for key, part in parts.items()}
    checked = []
    for key, text in texts.items():
        checked += [*key.split("axloom.document.")[1:], text]
    digests = b"".join(hashlib.sha256(text.encode()).digest() for text in checked)
    metadata = {"axloom.version": version, "axloom.sha256": hashlib.sha256(digests).hexdigest()}
    safetensors.numpy.save_file(tensors, path, metadata | texts)
    return path


def listing(tensors):
    return {
        name: {"dtype": array.dtype.name, "shape": array.shape, "crc32": zlib.crc32(array.data)}
        for name, array in tensors.items()
    }


def handwritten(path, operations, outputs=None, **weights):
    """A model of one argument, `x: float32[n]`, with one result."""
    interface = {
        "parameters": [{"name": "x", "positional": True, "value": {"array": 0}}],
        "inputs": [{"name": "x", "dtype": "float32", "shape": ["n"]}],
        "variants": [
            {"sizes": {"n": {"min": 2, "example": 4}}, "conditions": [], "results": {"array": 0}}
        ],
    }
    graph = {"operations": operations, "outputs": outputs or [len(operations) - 1]}
    return seal(
        path, {"interface": interface, "weights": listing(weights), "graph.0": graph}, weights
    )


def version_1_arguments(batch, length):
    ids = np.arange(batch * length).reshape(batch, length) * 7 % 11
    return ids, np.cos(np.arange(batch * length * 4, dtype=np.float32)).reshape(batch, length, 4)
