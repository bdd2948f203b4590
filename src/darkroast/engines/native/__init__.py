"""Our own CPU engine: kernels written in Python, which LLVM compiles on the user's machine.

Maps are kept NHWC in one block of memory. A convolution does the activations and sums
after it while its results are still in registers. What has no kernel runs on ONNX Runtime.
"""

import platform
import sys
from functools import cache


@cache
def unsupported_reason() -> str | None:
    """Why the engine cannot run here, if it cannot."""
    if sys.platform != "linux" or platform.machine() != "x86_64":
        return "it runs only on Linux, on x86-64"
    try:
        import llvmlite.binding as llvm

        llvm.check_jit_execution()
        features = llvm.get_host_cpu_features()
    except (ImportError, OSError, RuntimeError) as error:
        return f"llvmlite does not work: {error}"
    if llvm.llvm_version_info < (20,):
        return "it needs llvmlite 0.45 or later"
    return None if features.get("avx2") and features.get("fma") else "it needs a CPU with AVX2"
