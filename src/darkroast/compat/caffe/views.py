"""Writable views of a net's parameters, kept in step with the weights that the engines read."""

import numpy as np

from darkroast.caffe.python_layers import Blob
from darkroast.graph.core import Array
from darkroast.graph.weights import Weights


class ParamBlob(Blob):
    def __init__(self, views: "ParamArrays", key: str, shape: tuple[int, ...]) -> None:
        super().__init__(shape)
        self._views, self._key = views, key

    def _array(self, which: str) -> Array:
        return self._views.array(which, self._key).reshape(self.shape)


class ParamArrays:
    """A script may write to an array at any time, so those it holds are compared before
    each run.
    """

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._held: dict[str, dict[str, Array]] = {"data": {}, "diff": {}}

    def array(self, which: str, key: str) -> Array:
        if key not in self._held[which]:
            stored = self._weights[key]
            self._held[which][key] = (
                stored.copy() if which == "data" else np.zeros(stored.shape, np.float32)
            )
        return self._held[which][key]

    def push(self) -> None:
        for key, array in self._held["data"].items():
            if not np.array_equal(array, self._weights[key]):
                self._weights[key] = array.copy()

    def pull(self) -> None:
        for key, array in self._held["data"].items():
            array[...] = self._weights[key]
