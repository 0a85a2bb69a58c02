"""LLVM itself: from IR text to an object file, and from there into this process."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm

from axloom.targets.description import Target

_library_numbers = itertools.count()


class LoadedCode:
    """Machine code in this process, which is unloaded when this object is dropped."""

    def __init__(self, object_code: bytes, names: Sequence[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(object_code).add_current_process()
        for name in names:
            builder.export_symbol(name)
        self._library = builder.link(_jit(), f"axloom{next(_library_numbers)}")
        self.addresses: dict[str, int] = {name: self._library[name] for name in names}


def compile_object(source: str, target: Target) -> bytes:
    machine = _machine(target.triple, target.cpu, target.features)
    return bytes(machine.emit_object(_optimised(source, machine)))


def compile_assembly(source: str, target: Target) -> str:
    machine = _machine(target.triple, target.cpu, target.features)
    return str(machine.emit_assembly(_optimised(source, machine)))


def _optimised(source: str, machine: Any) -> Any:
    """The loops and vectors are final: all that is left is to lift temporaries into registers."""
    module = llvm.parse_assembly(source)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return module


@functools.cache
def _machine(triple: str, cpu: str, features: str) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


@functools.cache
def _jit() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # The older linker maps code and constants apart, and aborts if they land 2 GiB apart.
    return llvm.create_lljit_compiler(use_jit_link=sys.platform != "win32")
