"""What `axloom info` says of this machine."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
from typing import Any

from axloom.explanation.units import format_bytes
from axloom.runtime.cache import cache_entries, cache_folder
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.thread_count import OWN_VARIABLE, thread_count

_PACKAGES = "axloom", "numpy", "llvmlite", "safetensors", "torch", "transformers", "onnxruntime"
_VECTOR_FEATURES = "sse4", "avx", "fma", "f16c", "amx", "neon", "sve"


def facts() -> dict[str, Any]:
    target, sizes, versions = host_target(cores=1), [], {}
    for entry in cache_entries():
        with contextlib.suppress(OSError):
            sizes.append(entry.lstat().st_size)
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    cpu = {
        "name": target.cpu,
        "triple": target.triple,
        "vector_bits": 8 * target.vector_bytes,
        "l1_bytes": target.l1_bytes,
        "l2_bytes": target.l2_bytes,
        "features": [each[1:] for each in target.features.split(",") if each.startswith("+")],
    }
    cache = {"folder": str(cache_folder()), "files": len(sizes), "bytes": sum(sizes)}
    threads = thread_count()
    return {"versions": versions, "cpu": cpu, "threads": threads, "gpus": _gpus(), "cache": cache}


def described(found: dict[str, Any]) -> str:
    cpu, cache, gpus = found["cpu"], found["cache"], found["gpus"]
    caches = f"L1 {format_bytes(cpu['l1_bytes'])}, L2 {format_bytes(cpu['l2_bytes'])}"
    rows = {
        "Versions": ", ".join(f"{name} {version}" for name, version in found["versions"].items()),
        "CPU": f"{cpu['name']} ({cpu['triple']}), {cpu['vector_bits']}-bit vectors, {caches}",
        "Features": " ".join(f for f in cpu["features"] if f.startswith(_VECTOR_FEATURES)),
        "Threads": f"{found['threads']} (set {OWN_VARIABLE}; under PyTorch, its own count is used)",
        "GPU": "not known without PyTorch" if gpus is None else ", ".join(gpus) or "none",
        "Cache": f"{cache['folder']}, {cache['files']} files, {format_bytes(cache['bytes'])}",
        "": "Clear it with `axloom info --clear-cache`. AXLOOM_CACHE_DIR moves it.",
    }
    return "\n".join(f"{heading:<10}{text}" for heading, text in rows.items())


def _gpus() -> list[str] | None:
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return [torch.cuda.get_device_name(number) for number in range(count)]
