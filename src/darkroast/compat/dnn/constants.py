"""OpenCV 4's numbers for backends and targets."""

BACKENDS = (
    "DEFAULT",
    "HALIDE",
    "INFERENCE_ENGINE",
    "OPENCV",
    "VKCOM",
    "CUDA",
    "WEBNN",
    "TIMVX",
    "CANN",
)
TARGETS = (
    "CPU",
    "OPENCL",
    "OPENCL_FP16",
    "MYRIAD",
    "VULKAN",
    "FPGA",
    "CUDA",
    "CUDA_FP16",
    "HDDL",
    "NPU",
    "CPU_FP16",
)

CONSTANTS = {f"DNN_BACKEND_{name}": number for number, name in enumerate(BACKENDS)}
CONSTANTS |= {f"DNN_TARGET_{name}": number for number, name in enumerate(TARGETS)}
