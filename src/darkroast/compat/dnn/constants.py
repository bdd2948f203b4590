"""OpenCV 4's numbers for backends and targets."""

_BACKENDS = {"DEFAULT": 0, "HALIDE": 1, "INFERENCE_ENGINE": 2, "OPENCV": 3, "VKCOM": 4, "CUDA": 5}
_TARGETS = {
    "CPU": 0,
    "OPENCL": 1,
    "OPENCL_FP16": 2,
    "MYRIAD": 3,
    "VULKAN": 4,
    "FPGA": 5,
    "CUDA": 6,
    "CUDA_FP16": 7,
}

CONSTANTS = {f"DNN_BACKEND_{name}": number for name, number in _BACKENDS.items()}
CONSTANTS |= {f"DNN_TARGET_{name}": number for name, number in _TARGETS.items()}
