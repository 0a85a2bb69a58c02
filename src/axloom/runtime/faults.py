"""The error that a call raises when one of its kernels reports a fault."""

from __future__ import annotations

import enum

from axloom.errors import IndexOutOfRangeError, IntegerDivisionError
from axloom.ir.kernel import Cluster


class Fault(enum.IntEnum):
    INDEX_OUT_OF_RANGE = 1
    DIVISION_BY_ZERO = 2


_FAULTS = {
    Fault.INDEX_OUT_OF_RANGE: (IndexOutOfRangeError, "index out of range"),
    Fault.DIVISION_BY_ZERO: (IntegerDivisionError, "ZeroDivisionError: integer division by zero"),
}


def fault_error(cluster: Cluster, fault: Fault) -> Exception:
    kind, cause = _FAULTS[fault]
    return kind("\n".join([f"{cause}, in the kernel for:", *source_lines(cluster)]))


def source_lines(cluster: Cluster) -> list[str]:
    places: dict[str, list[str]] = {}
    for origin in cluster.origins:
        places.setdefault(f"{origin.location}  {origin.code}".strip(), []).append(origin.operation)
    return [f"  {place}  ({', '.join(dict.fromkeys(names))})" for place, names in places.items()]
