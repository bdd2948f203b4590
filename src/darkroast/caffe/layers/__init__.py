"""Caffe's layers, by family. Importing a module registers its readers."""

from darkroast.caffe.layers import (  # noqa: F401
    linear,
    losses,
    normalising,
    pointwise,
    pooling,
    recurrent,
    regions,
    resizing,
    shaping,
    ssd,
    ssd_training,
    yolo,
)
