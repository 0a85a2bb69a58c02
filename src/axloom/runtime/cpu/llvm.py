"""LLVM itself: from IR text to an object file, and from there into this process."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import sys
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite.utils import get_library_name

from axloom.hardware import Target
from axloom.runtime.memory import release_pages

LLVM_LOCK = llvm.ffi.lib._lock
"""llvmlite holds it during each call, as when any thread drops the last reference to some code."""
_LIBRARIES_PER_JIT = 32
"""A JIT keeps about 9 KiB for each library that it has unloaded, until it is dropped itself."""
_library_numbers = itertools.count()


class LoadedCode:
    """Machine code in this process, which is unloaded when this object is dropped."""

    def __init__(
        self, object_code: bytes, names: Sequence[str], imports: Mapping[str, int] = {}
    ) -> None:
        """`imports` has the addresses of functions that the code calls, beside the C library's."""
        builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        for name in names:
            builder.export_symbol(name)
        number = next(_library_numbers)
        jit = _jit(number // _LIBRARIES_PER_JIT)
        library = builder.link(jit, f"axloom{number}")
        weakref.finalize(self, _unload, library, jit).atexit = False
        self.addresses: dict[str, int] = {name: library[name] for name in names}


def _unload(library: Any, jit: Any) -> None:
    """`jit` must outlive its libraries, and the collector frees a cycle in any order."""
    library.close()


def release_llvm_pages() -> None:
    """Compiling maps some 50 MiB of LLVM's code. Any that is needed again comes back by itself."""
    name = os.fsencode(get_library_name())
    with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as mappings:
        for span, access, *_ in [line.split() for line in mappings if line.rstrip().endswith(name)]:
            if access == b"r-xp":  # Never written, unlike the data that the loader has relocated.
                start, end = (int(bound, 16) for bound in span.split(b"-"))
                release_pages(start, end - start)


def compile_object(source: str, target: Target) -> bytes:
    machine = _machine(target.triple, target.cpu, target.features)
    with _optimised(source, machine) as module:
        return bytes(machine.emit_object(module))


def compile_assembly(source: str, target: Target) -> str:
    machine = _machine(target.triple, target.cpu, target.features)
    with _optimised(source, machine) as module:
        return str(machine.emit_assembly(module))


@contextlib.contextmanager
def _optimised(source: str, machine: Any) -> Iterator[Any]:
    """The loops and vectors are final: all that is left is to lift temporaries into registers."""
    # A context keeps every constant and type that it has seen, so each module has its own.
    with llvm.create_context() as context, llvm.parse_assembly(source, context) as module:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(2)
        _passes().run(module, llvm.create_pass_builder(machine, tuning))
        yield module


@functools.cache
def _passes() -> Any:
    """Made once, since llvmlite never frees a pass manager."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    return passes


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


@functools.lru_cache(maxsize=1)
def _jit(generation: int) -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants apart, and aborts if they land 2 GiB apart.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
