"""The words of reports and pages: quantities, names of operations, and fusion's stages and
rules."""

from __future__ import annotations

import re

from axloom.compiler.fusion.patterns import Kind
from axloom.compiler.fusion.profit import Reason


def format_bytes(count: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >= 1 << power:
            return f"{count / (1 << power):.1f} {unit}"
    return f"{count} B"


def format_seconds(seconds: float) -> str:
    if seconds >= 10:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.1f} us"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


_ATTENTION = re.compile(r"^_scaled_dot_product_\w*?attention(_for_cpu)?")
_PREFIX = re.compile(
    r"^_?native_(?=batch_norm|layer_norm|group_norm|dropout)|^_(safe_)?(?=(log_)?softmax)"
)
_SUFFIX = re.compile(r"(?<=^batch_norm)_legit\w*|(?<=^max_pool\dd)_with_indices")
_QUOTED = re.compile(r"(?<=`)\w+(?=`)")


def short_name(operation: str) -> str:
    """`native_layer_norm` => `layer_norm`."""
    return _SUFFIX.sub("", _PREFIX.sub("", _ATTENTION.sub("attention", operation)))


def with_short_names(reason: str) -> str:
    """Shortens the names of operations in a sentence, where they stand between backticks."""
    return _QUOTED.sub(lambda name: short_name(name[0]), reason)


STAGE_PURPOSES = {
    "start": "Each operation starts as a pattern of its own.",
    "sink": "A map is substituted into its readers where that costs less than a copy in cache.",
    "split": "Long reductions are cut into chunks, and axes into the factors that reshapes make.",
    "lift": "A reduction with at most one reader becomes a tree.",
    "grow": "A tree of reductions joins the tree that reads it.",
    "contraction epilogue": "A matmul or convolution takes the maps that follow it.",
    "tree epilogue": "A tree of reductions takes the maps that follow it.",
    "scan epilogue": "A scan takes the maps that follow it along its rows.",
    "anchor": "Any maps and reductions join along their edges.",
    "recompute": "A map that joined nothing is recomputed where that beats a trip through memory.",
    "anchor again": "Maps and reductions that recomputing has made neighbours join.",
    "sort": "A sort joins the maps and reductions that share its rows.",
    "tile": "Contractions join whatever shares their rows, if a tile of those stays in cache.",
    "stencil": "Producers that are read at offsets join their reader, with a halo.",
    "horizontal": "Patterns that stream one input share that read.",
    "sibling contractions": "Contractions with a common factor share a loop nest.",
    "launch": "Each pattern is now a loop nest. Those that need no barrier share a kernel.",
}

_KINDS = {Kind.TRIVIAL: "map", Kind.TREE_TRIVIAL: "tree with maps"}

_LABELS = {
    Reason.FEW_LOOPS: "few shared loops",
    Reason.PARTIALS: "many partial results",
    Reason.ACROSS: "across threads",
    Reason.MUST_FINISH: "must finish first",
    Reason.OTHER_POSITIONS: "other threads' elements",
    Reason.REUSED: "read many times",
    Reason.CACHE: "exceeds the cache",
    Reason.CYCLE: "a kernel between",
    Reason.OPERATIONS: "too many operations",
    Reason.OPERANDS: "too many operands",
    Reason.WHOLE_FACTORS: "needs whole factors",
    Reason.LARGE_CONTRACTION: "faster alone",
    Reason.WINDOWS: "read through windows",
    Reason.REREAD: "would reread a factor",
    Reason.CHECKED: "may raise an error",
    Reason.ORDERED: "updates in order",
    Reason.SCHEDULED: "has a schedule",
    Reason.BEFORE_SCHEDULED: "waits for a schedule",
    Reason.OLD_VALUE: "old values needed",
    Reason.MAY_FAIL: "waits for checks",
    Reason.LAYOUT: "not row-major",
    Reason.DISABLED: "fusion disabled",
}


def name_of_kind(kind: Kind) -> str:
    """The name of a kind of pattern, as `STAGE_PURPOSES` uses it."""
    return _KINDS.get(kind, kind.value)


def label_of(rule: Reason) -> str:
    """A label for the rule that is short enough for an edge of the graph."""
    return _LABELS.get(rule, rule.name.lower().replace("_", " "))
