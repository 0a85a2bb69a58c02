"""The tuning constants and prices that steer the compiler's choices.

None of them decides what is legal: another value gives the same answers within the numerics
contract, at another speed. Limits that correctness rests on stay beside the code that needs them.

Each entry gives its unit, and ends by saying where its value comes from:

    Estimate.   Nobody recorded a measurement. The value was reasoned out, or tuned by hand.
    Measured:   What was observed, as the commit that set the value or the manual records it.

Nothing here was tuned on more than two cores, or on a GPU.

An *instruction* is one vector instruction, as `ir/work.py` counts them. *Work* is in
element-instructions: the points of a loop nest, times the instructions at each.
"""

# ---- Work and threads ----------------------------------------------------------------------------

PARALLEL_WORK = 100_000
"""Work below which waking other threads costs more than it saves. Estimate."""
SERIAL_SHARE = 16
"""One thread may delay the others by one part in this many of their time. Estimate."""
GATHER_INSTRUCTIONS = 12
"""Instructions for a read whose index is itself read from memory. Estimate."""


# ---- Simplification ------------------------------------------------------------------------------


# ---- Fusion --------------------------------------------------------------------------------------


# ---- Contractions on a CPU -----------------------------------------------------------------------


# ---- Other loop nests on a CPU -------------------------------------------------------------------


# ---- Inlining and loop passes --------------------------------------------------------------------

VERSIONED_INSTRUCTIONS = 256
"""Instructions in the largest tile that gets a second version for the interior of an array. In a
larger one the masks matter little, and a copy is slow to compile. Estimate."""
INTERIOR_SHARE_OF_ONE_TEST = 0.7
"""The share of tiles in which a condition must have one outcome to be assumed. Estimate."""
INTERIOR_SHARE = 0.4
"""The share of tiles that the interior version must serve, to be worth its code. Estimate."""
REPEATED_WORK_SHARE = 8
"""Inlining may repeat a stage's work by up to one part in this many of its consumers'. Estimate."""
FLOAT32_CHAIN_IN_SCHEDULES = 8192
"""Terms that a float32 accumulator of a user's schedule may take before it is kept in float64,
which bounds its rounding error. Estimate."""
GRADIENT_WASTE = 4
"""A loop kernel's gradient is a reduction, unless that visits this many times more points than a
scatter would. Estimate."""


# ---- Code generation for a CPU -------------------------------------------------------------------

STACK_TEMPORARY_BYTES = 2048
"""The largest temporary that goes on the stack: one AVX-512 register file. Estimate."""
STACK_FRAME_BYTES = 64 << 10
"""All of a kernel's temporaries on the stack, since a thread's stack may be small. Estimate."""
SHUFFLED_STRIDE = 8
"""The largest stride, in elements, at which whole loads and shuffles beat a gather. Estimate."""
MASKED_STORE_VECTOR_BYTES = 64
"""The vector width from which a CPU's masked stores beat storing lane by lane. Estimate."""


# ---- GPUs ----------------------------------------------------------------------------------------

GPU_LANES = 8
"""The most elements that a thread moves in one access. Estimate."""
GPU_TRANSPOSE_LANES = 4
"""The same in a transposed tile. Estimate."""
GPU_TILE_SIDE = 12
"""Elements along the shortest axis that is worth a transposed tile. Along a shorter one, the cache
serves strided accesses as well. Estimate."""
GPU_MINOR_ACCESS = 8
"""An access that moves this many times fewer bytes than the largest is ignored. Estimate."""
GPU_STENCIL_ROWS = 4
"""Rows of a stencil that one thread computes, loading their common inputs once. Estimate."""
GPU_UNROLLED_POINTS = 64
"""Loops with at most this many points in all are not merged, so that they can unroll. Estimate."""
GPU_HELD_ELEMENTS = 32
"""Elements of one tensor that a thread keeps in registers between stages. Estimate."""
GPU_ROW_ELEMENTS = 16
"""Elements of a long row for each thread: enough loads in flight, in few registers. Estimate."""
GPU_SHORT_ROW_BYTES = 64
"""One thread reads a row of up to this many bytes, since its first load caches it all. Estimate."""
GPU_SEGMENT_BYTES = 128
"""Bytes in one transaction of global memory. Estimate."""
GPU_FEWEST_TERMS = 4
"""The fewest terms of a strided reduction that are worth a thread. Estimate."""
GPU_BYTES_IN_FLIGHT = 16
"""Bytes that each thread of a pointwise kernel should be loading at once. Estimate."""


# ---- The runtime ---------------------------------------------------------------------------------
