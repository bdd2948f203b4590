"""`Python` layers: the user's own classes, written against pycaffe's blobs."""

import importlib
import math
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any, Protocol

import numpy as np

from darkroast.caffe.schema import Message
from darkroast.caffe.sources import DataSource
from darkroast.errors import Error, Place
from darkroast.graph.core import Array

TRAIN, TEST = 0, 1


class Blob:
    """An array and its gradient, as pycaffe presents them."""

    def __init__(self, shape: Sequence[int] = ()) -> None:
        self._shape = tuple(shape)
        self._arrays: dict[str, Array] = {}

    def _array(self, which: str) -> Array:
        if which not in self._arrays:
            self._arrays[which] = np.zeros(self._shape, np.float32)
        return self._arrays[which]

    @property
    def data(self) -> Array:
        return self._array("data")

    @data.setter
    def data(self, value: Array) -> None:
        self.data[...] = value

    @property
    def diff(self) -> Array:
        return self._array("diff")

    @diff.setter
    def diff(self, value: Array) -> None:
        self.diff[...] = value

    def reshape(self, *shape: int) -> None:
        old, self._shape = self._shape, tuple(map(int, shape))
        if self._shape != old:
            kept = self._arrays.items() if math.prod(old) == self.count else ()
            self._arrays = {which: array.reshape(self._shape) for which, array in kept}

    def assign(self, array: Array) -> None:
        self.reshape(*array.shape)
        self._array("data")[...] = array

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def count(self) -> int:
        return math.prod(self._shape)

    num = property(lambda self: (*self.shape, 1)[0])
    channels = property(lambda self: (*self.shape, 1, 1)[1])
    height = property(lambda self: (*self.shape, 1, 1, 1)[2])
    width = property(lambda self: (*self.shape, 1, 1, 1, 1)[3])


class _NoBlobs(list[Blob]):
    def add_blob(self, *shape: int) -> None:
        raise Error(
            "cannot learn blobs of its own", hint="write it with darkroast.extend.register_layer"
        )


class Layer:
    """The base class of Python layers."""

    param_str = ""
    phase = TEST
    blobs = _NoBlobs()

    def setup(self, bottom: list[Blob], top: list[Blob]) -> None: ...

    def reshape(self, bottom: list[Blob], top: list[Blob]) -> None: ...

    def forward(self, bottom: list[Blob], top: list[Blob]) -> None: ...

    def backward(self, top: list[Blob], propagate_down: list[bool], bottom: list[Blob]) -> None: ...


def _import_class(options: Message, place: Place) -> Any:
    """Import the layer's class. Its module says `import caffe`, so one stands in if need be."""
    stand_in = ModuleType("caffe")
    vars(stand_in).update(Layer=Layer, TRAIN=TRAIN, TEST=TEST)
    sys.modules.setdefault("caffe", stand_in)
    search_path = list(sys.path)
    sys.path += [os.getcwd(), os.path.dirname(os.path.abspath(place.file))]
    try:
        return getattr(importlib.import_module(options.module), options.layer)
    except (ImportError, AttributeError, ValueError) as error:
        raise Error(
            f"cannot import {options.layer} from {options.module}: {error}",
            where=place,
            hint="put the module beside the prototxt, or its folder on PYTHONPATH",
        ) from error
    finally:
        sys.path[:] = search_path
        if sys.modules.get("caffe") is stand_in:
            del sys.modules["caffe"]


class HostFunction(Protocol):
    """The user's own code in place of a layer."""

    def shapes(self, bottoms: Sequence[Sequence[int]]) -> list[tuple[int, ...]]: ...

    def forward(self, arrays: Sequence[Array]) -> list[Array]: ...


class PythonFunction:
    """One instance of the user's class, as a function of arrays."""

    def __init__(self, layer: Message, place: Place, *, training: bool) -> None:
        self._layer = _import_class(layer.python_param, place)()
        self._layer.param_str = layer.python_param.param_str
        self._layer.phase = TRAIN if training else TEST
        self._bottom, self._top = [Blob() for _ in layer.bottom], [Blob() for _ in layer.top]
        self._is_set_up = False

    def shapes(self, bottoms: Sequence[Sequence[int]]) -> list[tuple[int, ...]]:
        for blob, shape in zip(self._bottom, bottoms):
            blob.reshape(*shape)
        if not self._is_set_up:
            self._layer.setup(self._bottom, self._top)
            self._is_set_up = True
        self._layer.reshape(self._bottom, self._top)
        return [blob.shape for blob in self._top]

    def forward(self, arrays: Sequence[Array]) -> list[Array]:
        for blob, array in zip(self._bottom, arrays):
            blob.assign(array)
        self.shapes([array.shape for array in arrays])
        self._layer.forward(self._bottom, self._top)
        return [blob.data.copy() for blob in self._top]

    def backward(self, gradients: Sequence[Array], needed: list[bool]) -> list[Array]:
        for blob, gradient in zip(self._top, gradients):
            blob.diff = gradient
        self._layer.backward(self._top, needed, self._bottom)
        return [blob.diff for blob in self._bottom]


class PythonSource(DataSource):
    """A Python layer without bottoms. It keeps its own position, which a snapshot cannot hold."""

    workers = 0

    def __init__(self, layer: Message, place: Place, *, training: bool) -> None:
        super().__init__(layer, place, training=training)
        self._function = PythonFunction(layer, place, training=training)

    def shapes(self) -> list[tuple[int, ...]]:
        return self._function.shapes([])

    def read(self, index: int) -> tuple[list[Array], list[str]]:
        return self._function.forward([]), [str(self.place)]
