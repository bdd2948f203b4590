"""Opening a network's files."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from darkroast import files, limits, zoo
from darkroast.darknet.definition import DarknetDefinition, looks_like_cfg
from darkroast.data.names import checked_names
from darkroast.engines import EngineOptions
from darkroast.engines.choice import checked
from darkroast.errors import Error, one_of, warn
from darkroast.graph.core import Array
from darkroast.graph.weights import Weights
from darkroast.images.reading import Picture
from darkroast.network import pictures
from darkroast.network.definition import Definition, not_the_source
from darkroast.network.network import Network
from darkroast.network.session import Session

InputShape: TypeAlias = Sequence[int] | Mapping[str, Sequence[int]]


def load(
    definition: files.PathLike,
    weights: files.PathLike | None = None,
    *,
    names: files.PathLike | Sequence[str] | None = None,
    engine: str = "auto",
    device: str = "cpu",
    threads: int | None = None,
    optimize: str = "speed",
    dialect: str = "auto",
    partial: bool = False,
    input_shape: InputShape | None = None,
    seed: int | None = None,
    phase: str = "test",
    level: int = 0,
    stages: Sequence[str] = (),
    mean: files.PathLike | float | Sequence[float] | Array | None = None,
    scale: float | None = None,
    channels: str | None = None,
    letterbox: bool | None = None,
    allow_python: bool = False,
    int8: files.PathLike | Sequence[Picture] | None = None,
    precision: str = "float32",
) -> Network:
    """Open a Darknet `.cfg` or a Caffe `.prototxt`, told apart by content, with its weights.

    "zoo:NAME" stands for a published model's definition, weights, names and preprocessing, which
    are downloaded once. `darkroast zoo` lists them. An `.onnx` file that darkroast wrote can be run
    too.

    Args:
        weights: Without them the network gets fresh ones, drawn from `seed`.
        names: The class names, or a file with one on each line.
        engine: "auto", "native", "onnxruntime", "openvino" or "torch".
        device: "cpu", "cuda", "cuda:N" or "mps"; or ONNX Runtime's "tensorrt", "coreml" or
            "directml".
        precision: "float32", "tf32", "float16" or "bfloat16".
        threads: The default is every core that the process may use and the net can keep busy.
        optimize: "speed", "startup" (quicker to load, for a picture or two) or "none".
        dialect: The Darknet to follow: "auto", "alexeyab" or "pjreddie".
        partial: Accept weights that cover only some layers; the others start fresh.
        input_shape: Replaces the first input's shape, or several by name.
        phase, level, stages: The state that chooses a Caffe net's layers.
        mean, scale, channels: A picture, as 0 to 255 in the order "bgr" or "rgb", becomes the
            input as (picture - mean) * scale. `mean` is numbers, an array or a file.
        letterbox: Keep a picture's proportions when fitting it, or not, whatever the cfg says.
        allow_python: Let a Caffe net's Python layers import and run their code.
        int8: Run in 8 bits, by the `int8.json` that `darkroast quantize` wrote. Or calibrate now,
            on these pictures: a list, a folder or a list file.
    """
    options = checked(EngineOptions(engine, str(device), threads, optimize, precision=precision))
    if files.is_onnx(definition):
        asked = {
            "dialect": dialect != "auto",
            "partial": partial,
            "int8": int8 is not None,
            "phase": phase != "test",
            "level": level,
            "stages": stages,
        }
        session = _open_exported(definition, weights, options, _shapes(input_shape), asked)
        if own := session.pictures.names if names is None else names:
            session.pictures.names = checked_names(own, _classes(session))
        session.pictures.changes = _preparation_changes(mean, scale, channels, letterbox)
        return Network(session)
    if weights is None and zoo.is_name(definition):
        weights = definition
    stock = zoo.preprocessing(definition) | zoo.preprocessing(weights)
    mean = stock.get("mean") if mean is None else mean
    scale = stock.get("scale") if scale is None else scale
    published = None if partial else weights
    definition, weights = zoo.definition_file(definition), weights and zoo.weights_file(weights)
    names = zoo.class_names(published) if names is None else names
    opened = open_definition(
        read_definition(definition),
        os.fspath(definition),
        weights,
        dialect=dialect,
        input_shape=input_shape,
        phase=phase,
        level=level,
        stages=stages,
        allow_python=allow_python,
    )
    session = Session(opened, Weights(seed), options)
    if weights is not None:
        session.warn_of_fresh(
            session.load_weights([weights], allow_fresh=partial, allow_extra=partial), weights
        )
    if names is not None:
        session.pictures.names = checked_names(names, _classes(session))
    session.pictures.changes = _preparation_changes(mean, scale, channels, letterbox)
    _warn_of_unused(session, channels, partial and weights is None)
    if int8 is not None:
        from darkroast.network.int8 import use_int8

        use_int8(session, int8)
    return Network(session)


def _open_exported(
    path: files.PathLike,
    weights: files.PathLike | None,
    options: EngineOptions,
    shapes: Mapping[str | None, tuple[int, ...]],
    asked: Mapping[str, object],
) -> Session:
    from darkroast.network.exported import ExportedDefinition

    elsewhere = options.engine not in ("auto", "onnxruntime") or options.device != "cpu"
    if refused := [*filter(asked.get, asked), *["another engine or device"] * elsewhere]:
        raise Error(
            f"runs as it is, on ONNX Runtime and the CPU, so cannot have {refused[0]}",
            where=path,
            hint="give the net's own files",
        )
    definition = ExportedDefinition(path, next(iter(shapes.values()), None))
    session = Session(definition, Weights(0), replace(options, engine="onnxruntime"))
    if weights is not None and os.fspath(weights) != os.fspath(path):
        session.load_weights([weights])
    session.pictures.names = definition.names or None
    return session


def _warn_of_unused(session: Session, channels: str | None, is_partial_of_nothing: bool) -> None:
    path, shape = session.definition.path, next(iter(session.definition.input_shapes.values()), ())
    if channels and len(shape) == 4 and (channels.lower() == "gray") != (shape[1] < 3):
        warn(f"channels={channels!r} has no effect on an input of {shape[1]} channels", where=path)
    if is_partial_of_nothing:
        warn("partial has no effect without weights", where=path)


def _classes(session: Session) -> int:
    try:
        return pictures.class_count(session)
    except Error:  # the names will never be used
        return 0


def read_definition(path: files.PathLike) -> str:
    if files.is_onnx(path := zoo.definition_file(path)):
        raise not_the_source(path)
    with files.reading(path) as file:  # to name the usual slip, not the size that follows from it
        if os.path.isfile(path) and os.path.getsize(path) > limits.DEFINITION_BYTES:
            files.decode(file.read(4096), path)
    return files.read_text(path, limits.DEFINITION_BYTES)


def open_definition(
    text: str,
    path: str,
    weights: files.PathLike | None = None,
    *,
    dialect: str = "auto",
    input_shape: InputShape | None = None,
    phase: str = "test",
    level: int = 0,
    stages: Sequence[str] = (),
    allow_python: bool = False,
) -> Definition:
    shapes = _shapes(input_shape)
    definition: Definition
    if looks_like_cfg(text):
        if str(phase).lower() != "test":
            raise Error(
                f"is a Darknet cfg, but phase={phase!r} is for Caffe nets",
                where=path,
                hint="to train a cfg, use Solver or to_torch",
            )
        for name in ["level"] * bool(level) + ["stages"] * bool(stages):
            warn(f"{name} has no effect on a Darknet cfg", where=path)
        definition = DarknetDefinition.choose(text, path, dialect, weights)
        ((name, declared),) = definition.input_shapes.items()
        shape = shapes.get(None) or shapes.get(name, declared)
        definition.input_shapes[name] = shape if len(shape) == len(declared) else (1, *shape)
        if len(definition.input_shapes[name]) != len(declared):
            raise Error(f"input_shape is {shape}, but needs the axes of {declared}", where=path)
    elif re.search(r"[{<]|input\s*:", text) and not re.match(r"\s*<[!h]", text, re.IGNORECASE):
        # Protobuf is imported only for Caffe nets.
        from darkroast.caffe.definition import CaffeDefinition, NetState, NetText
        from darkroast.caffe.text import is_solver

        if is_solver(text):
            raise Error(
                "is a solver, not a net",
                where=path,
                hint="give the net that it names, or train with it",
            )
        if dialect != "auto":
            warn("dialect has no effect on a Caffe net", where=path)
        net = NetText.parse(text, path)
        wanted = frozenset([stages] if isinstance(stages, str) else stages).union(
            net.message.state.stage
        )
        state = NetState(
            one_of("phase", str(phase).lower(), ("train", "test")).upper(), level, wanted
        )
        definition = CaffeDefinition(net, state, allow_python=allow_python, input_shapes=shapes)
    else:
        raise Error(
            "is neither a Darknet cfg nor a Caffe prototxt" if text.strip() else "is empty",
            where=path,
            hint="a cfg starts with [net], and a prototxt has layer { ... } blocks",
        )
    if unknown := [
        name for name in shapes if name is not None and name not in definition.input_shapes
    ]:
        one_of("the input", unknown[0], definition.input_shapes)
    return definition


def _shapes(input_shape: InputShape | None) -> dict[str | None, tuple[int, ...]]:
    if input_shape is None:
        return {}
    named: Mapping[Any, Sequence[int]] = (
        input_shape if isinstance(input_shape, Mapping) else {None: input_shape}
    )
    shapes = {name: tuple(map(int, shape)) for name, shape in named.items()}
    if any(size < 1 for shape in shapes.values() for size in shape):
        raise Error(f"input_shape is {input_shape}, but every size must be at least 1")
    return shapes


def _preparation_changes(
    mean: Any, scale: float | None, channels: str | None, letterbox: bool | None
) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    if isinstance(mean, str | os.PathLike):
        from darkroast.caffe.blobs import read_mean

        changes["mean"] = read_mean(mean)
    elif mean is not None:
        array = np.array(mean, np.float32)
        changes["mean"] = array.reshape(-1, *(array.shape[-2:] if array.ndim > 1 else (1, 1)))
    if scale is not None:
        changes["scale"] = scale
    if channels is not None:
        changes["bgr"] = one_of("channels", channels.lower(), ("bgr", "rgb", "gray")) == "bgr"
    if letterbox is not None:
        changes["fit"] = "letterbox" if letterbox else "stretch"
    return changes
