"""A net's prototxt as a network that can be built for any input size."""

import copy
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from darkroast import files
from darkroast.caffe import text, weights_file
from darkroast.caffe.layers.context import PrototxtBuilder
from darkroast.caffe.layers.regions import is_python_proposal
from darkroast.caffe.python_layers import PythonFunction, PythonSource
from darkroast.caffe.schema import Message, enum_name, given
from darkroast.caffe.sources import SOURCES, Source
from darkroast.caffe.upgrade import upgrade
from darkroast.caffe.wiring import Wiring
from darkroast.errors import Error, Place, warn
from darkroast.graph.core import Array, Graph, Layer
from darkroast.graph.dims import Shape
from darkroast.graph.weights import Weights
from darkroast.images.fitting import Preparation

_SELECTING = ("DetectionOutput", "Proposal", "Python", "ArgMax", "ROIPooling", "PSROIPooling")
_ROLES = {"Softmax": "softmax", "SoftmaxWithLoss": "softmax_loss"} | dict.fromkeys(
    _SELECTING, "selection"
)


@dataclass(frozen=True)
class NetState:
    phase: str = "TEST"
    level: int = 0
    stages: frozenset[str] = frozenset()

    def merged(self, state: Message) -> "NetState":
        """Later phases and levels win, and stages add up."""
        phase = enum_name(state, "phase") if state.HasField("phase") else self.phase
        return NetState(phase, given(state, "level", self.level), self.stages | set(state.stage))

    def meets(self, rule: Message) -> bool:
        return (
            (not rule.HasField("phase") or enum_name(rule, "phase") == self.phase)
            and given(rule, "min_level", self.level)
            <= self.level
            <= given(rule, "max_level", self.level)
            and self.stages.issuperset(rule.stage)
            and self.stages.isdisjoint(rule.not_stage)
        )


@dataclass(frozen=True)
class NetText:
    """An up-to-date net message, with the place of each layer."""

    message: Message
    path: str
    locations: Sequence[Place]

    @classmethod
    def parse(cls, content: str, path: str) -> "NetText":
        prototxt = text.parse(content, path, "NetParameter")
        return cls.within(prototxt, prototxt.message)

    @classmethod
    def within(
        cls, prototxt: text.Prototxt, net: Message, field: str = "", index: int = 0
    ) -> "NetText":
        count = len(net.layer) + len(net.layers)
        found = prototxt.layer_lines[field, index]
        lines: list[int | None] = list(found) if len(found) == count else [None] * count
        try:
            upgrade(net, lines)
        except Error as error:
            error.where = prototxt.path
            raise
        return cls(net, prototxt.path, [Place(prototxt.path, line) for line in lines])


class CaffeDefinition:
    format = "caffe"
    weights_suffixes: tuple[str, ...] = (".caffemodel", ".h5")
    dialect = None

    def __init__(
        self,
        net: NetText,
        state: NetState,
        *,
        allow_python: bool = False,
        input_shapes: Mapping[str | None, tuple[int, ...]] | None = None,
        trained: Sequence[Layer] = (),
        must_read: bool = False,
    ) -> None:
        """`input_shapes` replaces declared shapes; the key None means the first input's.

        A test net uses the blobs of the `trained` layers. Unless the net `must_read` its data
        layers, one whose records are missing becomes a plain input.
        """
        self.path, self.message, self.state = net.path, net.message, state
        kept = [pair for pair in zip(net.message.layer, net.locations) if self._is_included(*pair)]
        if not kept:
            raise Error(
                f"has no layer for the {state.phase} phase",
                where=self.path,
                hint="is it a net's prototxt?",
            )
        self.layers, self.locations = [layer for layer, _ in kept], [place for _, place in kept]
        self._trained = {layer.name: layer for layer in trained}
        self._must_read = must_read
        self._notices: list[tuple[str, Place]] = []
        self._preset: Collection[str] = ()
        self._functions: dict[int, PythonFunction] = {}
        self.sources: list[Source] = []
        self.input_shapes: dict[str, tuple[int, ...]] = {}
        for index, (layer, place) in enumerate(kept):
            self._open(index, layer, place, allow_python, input_shapes or {})

    def _is_included(self, layer: Message, place: Place) -> bool:
        if layer.include and layer.exclude:
            raise Error(
                f"layer {layer.name} has both include and exclude rules",
                where=place,
                hint="keep one kind",
            )
        if layer.include:
            return any(map(self.state.meets, layer.include))
        return not any(map(self.state.meets, layer.exclude))

    def _is_training(self, layer: Message, training: bool = False) -> bool:
        if layer.HasField("phase"):
            return enum_name(layer, "phase") == "TRAIN"
        return training or self.state.phase == "TRAIN"

    def _open(
        self,
        index: int,
        layer: Message,
        place: Place,
        allow_python: bool,
        shapes: Mapping[str | None, tuple[int, ...]],
    ) -> None:
        """Find the shapes of a layer's tops, if it is one that starts the net."""
        kind, training = layer.type, self._is_training(layer)
        if kind == "Python" and not is_python_proposal(layer):
            if not allow_python:
                raise Error(
                    f"layer {layer.name} runs the Python module {layer.python_param.module}",
                    where=place,
                    hint="if you trust that code, pass allow_python=True (--allow-python)",
                )
            if layer.bottom:
                self._functions[index] = PythonFunction(layer, place, training=training)
                return
        elif kind != "Input" and kind not in SOURCES:
            return
        wanted = [shapes.get(top) for top in layer.top]
        if layer.top and not self.input_shapes:
            wanted[0] = shapes.get(None, wanted[0])
        if kind == "Input":
            declared = [tuple(shape.dim) for shape in layer.input_param.shape]
            declared *= len(layer.top) if len(declared) == 1 else 1
        else:
            source = SOURCES.get(kind, PythonSource)(layer, place, training=training)
            self.sources.append(source)
            declared = (
                source.shapes()
                if self._must_read
                else _source_shapes(source, wanted[0] if wanted else None)
            )
        for top, shape, default in zip(layer.top, wanted, [*declared, *[None] * len(layer.top)]):
            if shape is not None and default is not None and len(shape) == len(default) - 1:
                shape = (1, *shape)
            if (shape := default if shape is None else shape) is None:
                raise Error(
                    f"the input {top} has no shape",
                    where=place,
                    hint="pass input_shape (--input-shape)",
                )
            self.input_shapes[top] = shape

    def build(
        self, shapes: Mapping[str, Shape], *, training: bool = False, deltas: bool = False
    ) -> Graph:
        net = PrototxtBuilder(force_backward=self.message.force_backward, trained=self._trained)
        wiring = Wiring(net, shapes, self._functions)
        for layer, place in zip(self.layers, self.locations):
            wiring.add(layer, place, training=self._is_training(layer, training))
        self._notices, self._preset = wiring.notices, net.preset
        for built in net.graph.layers:
            built.role = _ROLES.get(built.type, "")
        return wiring.finish()

    def sharing(self, trained: Sequence[Layer]) -> "CaffeDefinition":
        """The same net, using the blobs of other layers of the same names."""
        twin = copy.copy(self)
        twin._trained = {layer.name: layer for layer in trained}
        return twin

    def report(self) -> None:
        for message, place in self._notices:
            warn(message, where=place)
        self._notices = []

    def preparation(self, graph: Graph, *, with_mean: bool = True) -> Preparation:
        if not self.sources:
            return Preparation(aligned_corners=False, bgr=True, scale=1)
        transform = self.sources[0].transform
        return Preparation(
            "crop" if transform.options.crop_size else "stretch",
            aligned_corners=False,
            bgr=True,
            mean=transform.mean if with_mean else None,
            scale=transform.options.scale,
        )

    def read_weights(
        self,
        path: files.PathLike,
        graph: Graph,
        *,
        allow_fresh: bool,
        allow_extra: bool,
        whole: bool = False,
    ) -> dict[str, Array]:
        names = [layer.name for layer in self.layers]
        arrays, unused = weights_file.read_weights(path, graph, names, skip_misfits=allow_extra)
        known = {*arrays, *self._preset}
        lacking = [layer for layer in graph.layers if not known.issuperset(layer.params)]
        if lacking and not allow_fresh:
            raise weights_file.unmatched(path, lacking, unused)
        return arrays

    def write_weights(
        self,
        path: files.PathLike,
        graph: Graph,
        weights: Weights,
        *,
        hdf5: bool | None = None,
        diffs: Mapping[str, Array] | None = None,
    ) -> None:
        hdf5 = str(path).lower().endswith((".h5", ".hdf5")) if hdf5 is None else hdf5
        weights_file.write_weights(
            path, self.message.name, self.layers, graph, weights, hdf5=hdf5, diffs=diffs
        )


def _source_shapes(source: Source, wanted: tuple[int, ...] | None) -> list[tuple[int, ...]]:
    """From the first record if it can be read, else from the caller or the definition."""
    try:
        shapes = source.shapes()
    except Error as error:
        row = (
            source.declared_row_shape()
            if wanted is None
            else wanted[-3:]
            if len(wanted) > 2
            else wanted[-1:]
        )
        if row is None:
            raise Error(
                f"layer {source.layer.name} has no shape without its data ({error.where}: "
                f"{error.message})",
                where=source.place,
                hint=(
                    "pass input_shape (--input-shape 1,3,32,32), or mend that: "
                    f"{error.hint or 'see above'}"
                ),
            ) from error
        shapes = source.with_labels(row)
    if wanted is None:
        return shapes
    batch = wanted[0] if len(wanted) == len(shapes[0]) else 1
    return [(batch, *shape[1:]) for shape in shapes]
