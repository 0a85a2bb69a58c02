"""The options that every entry point takes."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, fields

PASSES = ("fusion", "inlining", "compaction", "winograd")
PRECISIONS = ("float32", "bfloat16", "int8", "int4")


@dataclass(frozen=True)
class Options:
    strict: bool = False
    """An operation that would fall back to the framework is an error."""
    freeze: bool = False
    """A promise that weights will not change."""
    disable: frozenset[str] = frozenset()
    """Names from `PASSES` to leave out."""
    verify: bool = False
    """Each call compares each kernel with the reference interpreter."""
    precision: str = "float32"
    """What the factors of contractions may be rounded to. Any but the default implies `freeze`."""

    @staticmethod
    def parse(given: Mapping[str, object] | None, advice: str = "") -> Options:
        """Check a user's options, naming the valid ones if any is unknown."""
        given = dict(given or {})
        valid = sorted(field.name for field in fields(Options))
        if unknown := [name for name in given if name not in valid]:
            problem = f"unknown axloom option {unknown[0]!r}; the options are {', '.join(valid)}"
            raise ValueError(f"{problem}\n{advice}".rstrip())
        precision = checked_precision(given.get("precision", "float32"))
        if precision != "float32" and given.get("freeze") is False:
            raise ValueError(
                f"precision={precision!r} rounds weights once, so it needs freeze=True"
            )
        return Options(
            strict=_flag(given, "strict"),
            freeze=_flag(given, "freeze") or precision != "float32",
            precision=precision,
            verify=_flag(given, "verify"),
            disable=_passes(given.get("disable", ())),
        )

    def warn_if_lost_in_training(self) -> None:
        """For a call that needs gradients, which is often one that only lacks `no_grad`."""
        if self.precision in ("int8", "int4"):
            warnings.warn(
                f"precision={self.precision!r} rounds no weights in a call that needs gradients, "
                "which runs as under 'bfloat16'. For inference, use torch.no_grad().",
                stacklevel=1,
            )


def checked_precision(name: object) -> str:
    if not (isinstance(name, str) and name in PRECISIONS):
        raise ValueError(f"unknown precision {name!r}; the precisions are {', '.join(PRECISIONS)}")
    return name


def _flag(given: Mapping[str, object], name: str) -> bool:
    value = given.get(name, False)
    if not isinstance(value, bool):
        raise TypeError(f"the axloom option {name!r} takes True or False, not {value!r}")
    return value


def _passes(names: object) -> frozenset[str]:
    if isinstance(names, str):
        names = [names]
    if not isinstance(names, list | tuple | set | frozenset):
        raise TypeError(f"the axloom option 'disable' takes a list of pass names, not {names!r}")
    if unknown := [name for name in names if name not in PASSES]:
        raise ValueError(f"cannot disable {unknown[0]!r}; the passes are {', '.join(PASSES)}")
    return frozenset(names)
