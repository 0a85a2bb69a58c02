"""What a kernel can report. It then runs on, and stays inside its buffers."""

import enum


class Fault(enum.IntEnum):
    INDEX_OUT_OF_RANGE = 1
    DIVISION_BY_ZERO = 2
