"""The commands but `chat`. Each returns its result as text, and as figures for `--json`."""

from __future__ import annotations

import contextlib
import importlib.metadata
import importlib.util
import os
import sys
import traceback
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from axloom import api
from axloom.cli import CommandError, UsageError, WrongAnswer, engines, racing
from axloom.cli.racing import ReferenceAnswer
from axloom.cli.subjects import Code, Exported, pipeline_around, subject_named
from axloom.errors import AxloomError
from axloom.explanation.plan import Plan
from axloom.explanation.report import Report
from axloom.explanation.wording import format_bytes
from axloom.options import Options
from axloom.progress import step
from axloom.runtime.cache import cache_entries, cache_folder
from axloom.runtime.cpu.machines import host_target
from axloom.runtime.cpu.threads import OWN_VARIABLE, thread_count
from axloom.sharding.annotations import parse_shardings
from axloom.sharding.mesh import Mesh
from axloom.shipping.inspection import Inspection, other_precision

Value = TypeVar("Value")

_ROUNDS = 5


class Outcome(NamedTuple):
    text: str
    figures: dict[str, Any]


def bench(given: Namespace) -> Outcome:
    known = list(engines.PEERS)
    peers = known if given.peers is None else given.peers.replace(" ", "").split(",")
    if unknown := [name for name in peers if name not in (*known, "none")]:
        raise UsageError(f"there is no peer {unknown[0]!r}; give {', '.join(known)} or none")
    with _subject(given) as subject:
        step("computing the reference answer")
        if isinstance(subject, Exported):
            if subject.source.interface.state:
                raise UsageError("a step changes its state; time one with axloom explain --profile")
            arrays, precision = subject.checked_arrays(), subject.source.interface.precision
            expected = ReferenceAnswer(*subject.inspection.reference(arrays), precision)
            own = {racing.own_name(precision): racing.Engine(lambda file: file.bound(arrays))}
            result = racing.race(subject, expected, own, _ROUNDS, required=own)
        else:
            chosen = [name for name in known if name in peers]
            result = _race_code(subject, chosen, _precision_for(subject, given))
    return Outcome(str(result), {"model": given.model, **asdict(result)})


def _race_code(code: Code, peers: Sequence[str], precision: str) -> racing.Race:
    source, answer = "eager" if code.is_torch else "numpy", engines.plain(code)()
    exact, expected = ReferenceAnswer(source, answer), ReferenceAnswer(source, answer, precision)
    if not expected.arrays:
        raise CommandError("the model returns no array, so there is no answer to check")
    try:
        exact.check(engines.plain(code)(), "a second call")
    except WrongAnswer:
        raise CommandError(
            "two calls of the model give different answers, so none can be checked. "
            "For a module, call eval() first."
        ) from None
    ours, theirs = {"axloom": engines.JIT}, dict[str, racing.Engine]()
    if code.is_torch:
        is_module = isinstance(code.function, sys.modules["torch"].nn.Module)
        names = [racing.own_name(precision), *["axloom-frozen"] * is_module]
        ours = {name: (engines.OURS | engines.OURS_ROUNDED)[name] for name in names}
        for peer in peers:
            theirs |= engines.nearest(peer, precision)
    return racing.race(code, expected, ours | theirs, _ROUNDS, ours, {source: engines.plain(code)})


def _precision_for(code: Code, given: Namespace) -> str:
    precision: str = given.precision or "float32"
    if precision != "float32" and not code.is_torch:
        raise UsageError(
            f"NumPy code has no frozen weights to round. Export it with --precision {precision}, "
            f"and {given.command} the file."
        )
    return precision


def explain(given: Namespace) -> Outcome:
    with _subject(given) as subject:
        step("compiling")
        if isinstance(subject, Exported):
            arrays = subject.checked_arrays() if given.profile else None
            inspection = Inspection(subject.source, subject.sizes, as_run=True)
            report = inspection.explain(Options(), arrays)
        else:
            function, args, kwargs = subject.function, subject.args, subject.kwargs
            settings = {"profile": given.profile, "precision": _precision_for(subject, given)}
            report = api.explain(function, *args, kwargs=kwargs, **settings)
    text = _text_or_page(report, given.output)
    parts = "kernels", "fallbacks", "boundaries", "layers"
    return Outcome(text, {part: list(map(asdict, getattr(report, part))) for part in parts})


def plan(given: Namespace) -> Outcome:
    mesh, shardings = Mesh(**_once_each(given.mesh, "--mesh")), _once_each(given.shard, "--shard")
    with _subject(given, needs_weights=False) as subject:
        step("planning")
        if isinstance(subject, Exported):
            made = subject.inspection.plan(mesh, *parse_shardings(shardings, given.memory))
        else:
            function, args, kwargs = subject.function, subject.args, subject.kwargs
            settings = {"mesh": mesh, "shardings": shardings, "memory": given.memory}
            made = api.plan(function, *args, kwargs=kwargs, **settings)
    collectives = [
        {"kind": each.kind, "mesh_dim": each.mesh_dim, "bytes": each.bytes, "cause": each.cause}
        for each in made.collectives
    ]
    figures = {"placements": made.placements, "collectives": collectives}
    predicted = {"predicted": asdict(made.predicted), "recipe": made.recipe}
    text = _text_or_page(made, given.output)
    return Outcome(text, {**figures, "conflicts": made.conflicts, **predicted})


def export(given: Namespace) -> Outcome:
    path, precision = Path(given.output), given.precision or "float32"
    if given.generate:
        return _export_for_generation(given, path, precision)
    with _subject(given) as subject:
        if isinstance(subject, Exported):
            raise UsageError(f"{given.model} is an exported file already")
        function, args, kwargs = subject.function, subject.args, subject.kwargs
        pipeline = pipeline_around(function) if subject.is_pretrained else None
        dynamic = None if given.static else subject.dynamic
        interface = api.export_call(function, args, kwargs, dynamic, path, precision, pipeline)
    size = path.stat().st_size
    inputs = {e.name: {"dtype": e.dtype.label, "shape": e.shape} for e in interface.inputs}
    text = f"Wrote {path} ({format_bytes(size)}), which takes {interface}"
    text += ". Its `encode` takes texts." if interface.entries else ""
    figures = {"path": str(path), "bytes": size, "inputs": inputs, "precision": precision}
    return Outcome(text, figures)


def _export_for_generation(given: Namespace, path: Path, precision: str) -> Outcome:
    if given.static:
        raise UsageError("--generate leaves the batch and the length free, so it takes no --static")
    with _subject(given) as subject:
        if isinstance(subject, Exported):
            raise UsageError(f"{given.model} is an exported file already")
        examples = *subject.args, *subject.kwargs.values()
        api.export(subject.function, *examples, path=path, precision=precision, generate=True)
    size = path.stat().st_size
    figures = {"path": str(path), "bytes": size, "precision": precision}
    return Outcome(f"Wrote {path} ({format_bytes(size)}), which generates text", figures)


def info(given: Namespace) -> Outcome:
    for entry in cache_entries() if given.clear_cache else ():
        entry.unlink(missing_ok=True)
    figures = _machine_facts()
    return Outcome(_machine_text(figures), figures)


COMMANDS = {command.__name__: command for command in (bench, explain, plan, export, info)}


@contextlib.contextmanager
def _subject(given: Namespace, needs_weights: bool = True) -> Iterator[Code | Exported]:
    """Loads the model, and turns gradients off. An error in the user's file names its line."""
    _check_output(given)
    step(f"loading {given.model}")
    try:
        sizes = _once_each(given.size, "--size")
        generates = getattr(given, "generate", False)
        subject = subject_named(given.model, given.input, sizes, needs_weights, generates)
        asked = getattr(given, "precision", None)
        if isinstance(subject, Exported) and (problem := other_precision(subject.source, asked)):
            raise UsageError(problem)
        torch = sys.modules.get("torch")
        with torch.no_grad() if torch else contextlib.nullcontext():
            yield subject
    except AxloomError:
        raise
    except (Exception, SystemExit) as error:  # The model's exit code is not the command's.
        file = os.path.abspath(os.path.expanduser(given.model.rpartition(":")[0]))
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        if not frames:
            raise
        place = f"{os.path.basename(file)}:{frames[-1].lineno}"
        raise CommandError(f"{place}: {type(error).__name__}: {error}") from error


def _text_or_page(result: Report | Plan, path: str | None) -> str:
    if not path:
        return str(result)
    step("drawing the page")
    result.save(path)
    return f"Wrote {path}: {str(result).splitlines()[0]}"


def _once_each(pairs: Sequence[tuple[str, Value]], flag: str) -> dict[str, Value]:
    names = [name for name, _ in pairs]
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"{flag} gives {name} twice")
    return dict(pairs)


def _check_output(given: Namespace) -> None:
    """Refuses a bad `-o` before any slow work is done."""
    if getattr(given, "output", None) is None:
        return
    path = Path(given.output)
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"-o takes a file in a folder that exists, not {given.output!r}")
    for model in (given.model, given.model.rpartition(":")[0]):
        if path.exists() and os.path.exists(model) and path.samefile(model):
            raise UsageError(f"-o would overwrite the model, {model}")


_PACKAGES = "axloom", "numpy", "llvmlite", "torch", "transformers", "onnxruntime", "openvino"
_VECTOR_FEATURES = "sse4", "avx", "fma", "f16c", "amx", "neon", "sve", "dotprod", "i8mm", "bf16"


def _machine_facts() -> dict[str, Any]:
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


def _machine_text(found: dict[str, Any]) -> str:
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
