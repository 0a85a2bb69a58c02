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


# ---- Code generation for a CPU -------------------------------------------------------------------


# ---- GPUs ----------------------------------------------------------------------------------------


# ---- The runtime ---------------------------------------------------------------------------------
