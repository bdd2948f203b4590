"""`cv2.dnn.Net`, for Darknet and Caffe networks."""

import importlib
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TypeAlias

import numpy as np

from darkroast import files
from darkroast.compat.dnn.blobs import per_channel
from darkroast.compat.dnn.constants import CONSTANTS
from darkroast.compat.dnn.naming import Part, parts_of
from darkroast.compat.unsupported import StandIn
from darkroast.detection.decode import decode_all
from darkroast.engines import EngineOptions
from darkroast.engines.choice import checked
from darkroast.errors import Error, some, suggest, warn
from darkroast.graph import emit
from darkroast.graph.builder import Builder, Value
from darkroast.graph.core import Array, Graph
from darkroast.graph.dims import describe
from darkroast.graph.weights import Weights
from darkroast.network.loading import open_definition, read_definition
from darkroast.network.pictures import box_heads
from darkroast.network.session import Session

PathOrBuffer: TypeAlias = files.PathLike | bytes | bytearray | Array | None

_WEIGHTS_SUFFIXES = (".weights", ".caffemodel")
_DEFINITION_SUFFIXES = (".cfg", ".prototxt")


class Layer(StandIn):
    def __init__(self, net: "Net", part: Part) -> None:
        self._net, self._part = net, part
        self.name, self.type = part.name, part.type

    @property
    def blobs(self) -> tuple[Array, ...]:
        session = self._net._session
        vector = (
            (1, -1)
            if session.definition.format == "darknet" or self.type == "InnerProduct"
            else (-1, 1)
        )
        arrays = (session.weights[key].copy() for key in self._part.params)
        return tuple(array if array.ndim > 1 else array.reshape(vector) for array in arrays)

    @blobs.setter
    def blobs(self, arrays: Sequence[Array]) -> None:
        weights, keys = self._net._session.weights, self._part.params
        for key, array in zip(keys, arrays):
            if np.size(array) != weights.params[key].size or len(arrays) > len(keys):
                raise Error(
                    f"layer {self.name} has blobs of "
                    f"{some(describe(weights.params[k].shape) for k in keys)}, not "
                    f"{describe(np.shape(array))}"
                )
            weights[key] = np.array(array, np.float32)
        self._net._unset.discard(self._net._session.graph.layers[self._part.layer].name)


class Net(StandIn):
    _REMEDIES: ClassVar = {
        "dump": "darkroast info lists the layers",
        "getFLOPS": "darkroast info gives it",
        "forwardAsync": "use forward",
        "quantize": "darkroast convert --int8 quantises",
    }

    def __init__(self, session: Session, unset: Sequence[str]) -> None:
        self._session, self._unset = session, set(unset)
        self._parts = parts_of(session)
        self._inputs: dict[str, Array] = {}
        self._nanoseconds = 0

    def empty(self) -> bool:
        return False

    def setInput(
        self, blob: Array, name: str = "", scalefactor: float = 1.0, mean: Any = None
    ) -> None:
        x = np.array(blob, np.float32)
        if mean is not None and x.ndim == 4:
            x -= per_channel(mean, x.shape[1])
        # OpenCV calls a Darknet net's input "data".
        is_named = name and self._session.definition.format == "caffe"
        x = x if scalefactor == 1 else x * np.float32(scalefactor)
        self._inputs |= self._session.inputs_from({name: x} if is_named else x)

    def forward(
        self,
        outputName: str | Sequence[str] | None = None,
        *,
        outBlobNames: Sequence[str] | None = None,
    ) -> Any:
        """The last layer's output, a named layer's, or a tuple for a list of names."""
        start, session, asked = time.perf_counter_ns(), self._session, outBlobNames or outputName
        if self._unset:
            raise Error(
                f"has no weights for {some(sorted(self._unset))}",
                where=session.definition.path,
                hint="give the weights file, or set getLayer(...).blobs",
            )
        if not self._inputs:
            raise Error("forward was called before setInput")
        is_one = asked is None or isinstance(asked, str)
        names = (
            [str(asked or self._parts[-1].name)] if is_one else [str(name) for name in asked or ()]
        )
        base, feeds = session.setting(self._inputs)
        graph = session.derived(self._with_outputs, base, tuple(names))
        values = session.run(graph, graph.outputs.values(), feeds)
        results = tuple(self._laid_out(name, values[graph.outputs[name]]) for name in names)
        self._nanoseconds = time.perf_counter_ns() - start
        return results[0] if is_one else results

    def _with_outputs(self, graph: Graph, names: Sequence[str]) -> Graph:
        net, parts = Builder(graph), {part.name: part for part in self._parts}
        blobs = graph.named_values() if self._session.definition.format == "caffe" else {}
        if unknown := [name for name in names if name not in parts and name not in blobs]:
            raise Error(f"the network has no layer {unknown[0]!r}", hint=suggest(unknown[0], parts))
        outputs = {
            name: _value_of(net, parts[name]).name if name in parts else blobs[name]
            for name in names
        }
        return replace(net.graph, outputs=outputs)

    def _laid_out(self, name: str, array: Array) -> Array:
        graph, definition = self._session.graph, self._session.definition
        found = (
            i
            for i, layer in enumerate(graph.layers)
            if name in (layer.name, *(port.name for port in layer.outputs))
        )
        if (index := next(found, None)) is None or graph.layers[index].type != "DetectionOutput":
            return array
        # OpenCV orders the rows by picture and score, and pads them with zeros to a fixed count.
        rows = array[0, 0][array[0, 0, :, 1] >= 0]
        batch = len(next(iter(self._inputs.values())))
        count = getattr(definition, "layers")[index].detection_output_param.keep_top_k * batch  # noqa: B009
        return np.pad(
            rows[np.lexsort((-rows[:, 2], rows[:, 0]))], ((0, max(count - len(rows), 0)), (0, 0))
        )[None, None]

    def getLayerNames(self) -> tuple[str, ...]:
        return tuple(part.name for part in self._parts)

    def getLayerTypes(self) -> tuple[str, ...]:
        return tuple(sorted({part.type for part in self._parts}))

    def getLayerId(self, layer: str) -> int:
        """From 1, or -1 if there is no such layer."""
        return next(
            (number for number, part in enumerate(self._parts, 1) if part.name == layer), -1
        )

    def getLayer(self, layerId: int | str) -> Layer:
        number = self.getLayerId(layerId) if isinstance(layerId, str) else int(layerId)
        if not 0 < number <= len(self._parts):
            raise Error(
                f"the network has no layer {layerId!r}",
                hint=suggest(str(layerId), self.getLayerNames()),
            )
        return Layer(self, self._parts[number - 1])

    def getParam(self, layer: int | str, numParam: int = 0) -> Array:
        return self.getLayer(layer).blobs[numParam]

    def getUnconnectedOutLayers(self) -> Array:
        graph = self._session.graph
        read = {port.value for layer in graph.layers for port in layer.inputs}
        ends = {
            i
            for i, layer in enumerate(graph.layers)
            if layer.outputs and read.isdisjoint(p.value for p in layer.outputs)
        }
        last_parts = {
            part.layer: number
            for number, part in enumerate(self._parts, 1)
            if part.layer in ends or part.stage == "rows"
        }
        return np.array(list(last_parts.values()), np.int32)

    def getUnconnectedOutLayersNames(self) -> tuple[str, ...]:
        return tuple(self._parts[number - 1].name for number in self.getUnconnectedOutLayers())

    def setPreferableBackend(self, backendId: int) -> None:
        if backendId == CONSTANTS["DNN_BACKEND_INFERENCE_ENGINE"]:
            self._prefer(EngineOptions("openvino"))

    def setPreferableTarget(self, targetId: int) -> None:
        if targetId in (CONSTANTS["DNN_TARGET_CUDA"], CONSTANTS["DNN_TARGET_CUDA_FP16"]):
            self._prefer(EngineOptions(device="cuda"))
        elif targetId != CONSTANTS["DNN_TARGET_CPU"]:
            warn(
                f"target {targetId} is not supported, so the network stays on the CPU",
                hint="DNN_TARGET_CUDA is",
            )

    def _prefer(self, options: EngineOptions) -> None:
        """A preference, as in OpenCV: one that cannot be met is a warning."""
        try:
            self._session = Session(
                self._session.definition, self._session.weights, checked(options)
            )
        except Error as error:
            warn(f"{error.message}, so the network stays as it is", hint=error.hint)

    def getPerfProfile(self) -> tuple[int, Array]:
        """The last forward's ticks, in nanoseconds. Layers run fused, so their own times are 0."""
        return self._nanoseconds, np.zeros(len(self._parts))


def _value_of(net: Builder, part: Part) -> Value:
    layer = net.graph.layers[part.layer]
    if part.stage == "rows":
        decoded = decode_all(
            net, [head for head in box_heads(net.graph) if head.layer == layer.name]
        )
        rows = emit.concat([decoded.boxes, decoded.objectness, decoded.scores], 2)
        return emit.reshape(rows, *rows.shape[1:]) if rows.shape[0] == 1 else rows
    if part.stage == "channels last":
        return emit.move_last(net.value(layer.inputs[0].value), 1)
    if not layer.outputs:
        raise Error(f"layer {layer.name} has no output")
    value = net.value(
        layer.inputs[0].value
        if part.stage == "input"
        else layer.taps.get(part.stage, layer.outputs[0].value)
    )
    # In OpenCV a Darknet softmax keeps its input's shape, and a connected layer is flat.
    source = next((x for x in net.graph.layers[part.layer :: -1] if x.type != "cost"), layer)
    if source.type == "softmax" and net.graph.layers[int(source.name) - 1].type != "connected":
        return emit.reshape(value, *net.value(source.inputs[0].value).shape)
    return emit.flatten(value) if source.type == "connected" else value


def _is_path(source: PathOrBuffer) -> bool:
    return isinstance(source, str | os.PathLike)


def _read(definition: PathOrBuffer, weights: PathOrBuffer) -> Net:
    if isinstance(definition, str | os.PathLike):
        text, path = read_definition(definition), os.fspath(definition)
    else:
        text, path = (
            files.decode(
                bytes(definition or b"")
                if not isinstance(definition, np.ndarray)
                else definition.tobytes(),
                "the buffer",
            ),
            "the buffer",
        )
    with tempfile.TemporaryDirectory() as folder:
        if weights is None or isinstance(weights, str | os.PathLike):
            stored = os.fspath(weights) if weights else None
        else:
            Path(stored := os.path.join(folder, "weights buffer")).write_bytes(bytes(weights))
        opened = open_definition(text, path, stored)
        for layer in getattr(opened, "layers", ()):
            if layer.type == "PriorBox" and not layer.prior_box_param.HasField("clip"):
                layer.prior_box_param.clip = True  # OpenCV's default, not SSD's
        session = Session(opened, Weights(), EngineOptions())
        # A script may set a Caffe layer's blobs itself, as the colorization sample does.
        unset = session.load_weights(
            [stored] if stored else [], allow_fresh=opened.format == "caffe"
        )
    return Net(session, unset)


def readNetFromDarknet(
    cfgFile: PathOrBuffer = None,
    darknetModel: PathOrBuffer = None,
    *,
    bufferCfg: PathOrBuffer = None,
    bufferModel: PathOrBuffer = None,
) -> Net:
    return _read(
        bufferCfg if cfgFile is None else cfgFile,
        bufferModel if darknetModel is None else darknetModel,
    )


def readNetFromCaffe(
    prototxt: PathOrBuffer = None,
    caffeModel: PathOrBuffer = None,
    *,
    bufferProto: PathOrBuffer = None,
    bufferModel: PathOrBuffer = None,
) -> Net:
    return _read(
        bufferProto if prototxt is None else prototxt,
        bufferModel if caffeModel is None else caffeModel,
    )


def is_ours(*arguments: Any, **options: Any) -> bool:
    """Whether `readNet` is being asked for a Darknet or a Caffe net."""
    names = [os.fspath(item).lower() for item in (*arguments, *options.values()) if _is_path(item)]
    return any(
        name in ("darknet", "caffe") or name.endswith(_WEIGHTS_SUFFIXES + _DEFINITION_SUFFIXES)
        for name in names
    )


def readNet(
    model: PathOrBuffer = None,
    config: PathOrBuffer = None,
    framework: PathOrBuffer = None,
    *,
    bufferModel: PathOrBuffer = None,
    bufferConfig: PathOrBuffer = None,
) -> Any:
    """`readNet(weights, definition)` in either order, or `readNet("darknet", weights,
    definition)` on buffers.
    """
    if not is_ours(model, config, framework):
        try:
            cv2 = importlib.import_module("cv2")
        except ImportError:
            raise Error(
                f"{model!s:.100} is neither a Darknet nor a Caffe file",
                hint="other formats need OpenCV itself",
            ) from None
        return cv2.dnn.readNet(*(item for item in (model, config, framework) if item is not None))
    if bufferConfig is not None:
        return _read(bufferConfig, config if bufferModel is None else bufferModel)
    if isinstance(model, str) and model.lower() in ("darknet", "caffe"):
        return _read(framework, config)
    is_swapped = str(model).lower().endswith(_DEFINITION_SUFFIXES) or str(config).lower().endswith(
        _WEIGHTS_SUFFIXES
    )
    return _read(model, config) if is_swapped else _read(config, model)
