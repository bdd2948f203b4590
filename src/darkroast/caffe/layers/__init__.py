"""Caffe's layers, by family. Importing a module registers its readers."""

from darkroast.caffe.layers import (  # noqa: F401
    losses,
    normalising,
    pointwise,
    pooling,
    products,
    recurrent,
    regions,
    shaping,
    ssd,
)
