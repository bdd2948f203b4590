"""Turning steps into machine code, which is kept in memory and on disk."""

import ctypes
import hashlib
import os
import threading
from contextlib import suppress
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from darkroast.engines import cache as disk
from darkroast.engines.native.arguments import emit, variant
from darkroast.engines.native.code import Code
from darkroast.engines.native.plan import Step

Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
_OBJECT = "kernel.o"
_LOCK = threading.Lock()
os.register_at_fork(
    before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
)


class Compiler:
    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        features = llvm.get_host_cpu_features()
        self.lanes = 16 if features.get("avx512f") else 8
        self._cpu = {"cpu": llvm.get_host_cpu_name(), "features": features.flatten()}
        self._machine = self._new_machine()
        # An engine takes its machine over, so it gets one of its own.
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._new_machine())
        self._addresses: dict[str, int] = {}

    def _new_machine(self) -> Any:
        target = llvm.Target.from_triple(llvm.get_process_triple())
        return target.create_target_machine(**self._cpu, opt=2, jit=True)

    def address(self, step: Step) -> int:
        key = f"{variant(step)} {self.lanes}"
        with _LOCK:
            if key not in self._addresses:
                name = f"{step.kernel.__name__}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
                loaded = llvm.ObjectFileRef.from_data(self._kept_or_compiled(name, step))
                self._engine.add_object_file(loaded)
                self._engine.finalize_object()
                self._addresses[key] = self._engine.get_function_address(name)
            return self._addresses[key]

    def _kept_or_compiled(self, name: str, step: Step) -> bytes:
        key = disk.key_for(name, self._cpu, llvm.llvm_version_info)
        if entry := disk.find(key):
            with suppress(OSError):  # another process may have just evicted it
                return (entry / _OBJECT).read_bytes()
        compiled = self._compile(name, step)
        disk.store(key, lambda folder: (folder / _OBJECT).write_bytes(compiled))
        return compiled

    def _compile(self, name: str, step: Step) -> bytes:
        code = Code(name, self.lanes)
        emit(code, step)
        module = llvm.parse_assembly(code.finish(), llvm.create_context())
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        tuning = llvm.create_pipeline_tuning_options(speed_level=2)
        # The kernels are unrolled and vectorised as they should be.
        tuning.loop_unrolling = tuning.loop_vectorization = tuning.loop_interleaving = False
        tuning.slp_vectorization = False
        passes = llvm.create_pass_builder(self._machine, tuning)
        passes.getModulePassManager().run(module, passes)
        return bytes(self._machine.emit_object(module))


def compiler() -> Compiler:
    """The only one. Code lasts as long as its compiler, so two threads must not each make one."""
    with _LOCK:
        return _only_compiler()


_only_compiler = cache(Compiler)
