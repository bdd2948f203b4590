"""What a script asks of OpenCV's backends, as the choice of an engine."""

from dataclasses import dataclass

from darkroast.compat.dnn.constants import BACKENDS, TARGETS
from darkroast.engines import EngineOptions
from darkroast.engines.choice import checked
from darkroast.errors import Error


@dataclass(frozen=True)
class Preferences:
    backend: int = 0
    target: int = 0
    winograd: bool = True
    fusion: bool = True

    def options(self) -> EngineOptions:
        backend = dict(enumerate(BACKENDS)).get(self.backend, self.backend)
        target = dict(enumerate(TARGETS)).get(self.target, self.target)
        if backend not in ("DEFAULT", "OPENCV", "CUDA", "INFERENCE_ENGINE"):
            raise Error(f"the backend {backend} is not supported", hint="DNN_BACKEND_CUDA is")
        if target not in ("CPU", "CUDA", "CUDA_FP16"):
            raise Error(f"the target {target} is not supported", hint="DNN_TARGET_CUDA is")
        optimize = "speed" if self.fusion else "none"
        if target != "CPU":
            precision = "float16" if target == "CUDA_FP16" else "float32"
            return checked(EngineOptions(device="cuda", optimize=optimize, precision=precision))
        engine = "openvino" if backend == "INFERENCE_ENGINE" else "auto"
        if self.fusion and not self.winograd:  # our own kernels use it even for a quick start
            engine, optimize = "onnxruntime" if engine == "auto" else engine, "startup"
        return checked(EngineOptions(engine, optimize=optimize))
