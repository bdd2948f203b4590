"""INT8, by ONNX Runtime's quantiser."""

import logging
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from darkroast.graph.core import Array

# A depthwise convolution loses much accuracy in 8 bits, and gains no speed.
_QUANTISED = ("Conv", "Gemm")


def quantise(model: Any, samples: Iterable[Mapping[str, Array]]) -> Any:
    """Quantise a model's Conv and Gemm nodes. An input that a sample lacks is given zeros."""
    import onnx
    from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_static

    shapes = {
        port.name: [dim.dim_value or 1 for dim in port.type.tensor_type.shape.dim]
        for port in model.graph.input
    }
    feeds = (
        {name: sample.get(name, np.zeros(shape, np.float32)) for name, shape in shapes.items()}
        for sample in samples
    )

    class Reader(CalibrationDataReader):  # type: ignore[misc]
        def get_next(self) -> dict[str, Array] | None:
            return next(feeds, None)

    grouped = [
        node.name
        for node in model.graph.node
        if any(a.name == "group" and a.i > 1 for a in node.attribute)
    ]
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it advises steps that we have taken, on the root logger
    try:
        with tempfile.TemporaryDirectory() as folder:
            source, target = Path(folder, "float.onnx"), Path(folder, "int8.onnx")
            onnx.save(model, source)
            quantize_static(
                source,
                target,
                Reader(),
                op_types_to_quantize=list(_QUANTISED),
                nodes_to_exclude=grouped,
                per_channel=True,
                reduce_range=True,  # without VNNI, sums of full 8-bit products saturate
                activation_type=QuantType.QUInt8,
            )
            return onnx.load(target)
    finally:
        logging.disable(level)
