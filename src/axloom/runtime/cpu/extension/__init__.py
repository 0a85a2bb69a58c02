"""What a C extension would do, in LLVM IR: whole calls of NumPy programs with no Python bytecode.

`steps` runs generated Python from a table, `arrays.ll` has quick guards for that to call, and
`direct` allocates a program's outputs and launches it. Nothing depends on them but speed.
"""
