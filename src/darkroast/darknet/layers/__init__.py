"""The sections of a cfg, by family. Importing a module registers its readers."""

from darkroast.darknet.layers import (  # noqa: F401
    convolution,
    heads,
    joining,
    pointwise,
    pooling,
    recurrent,
    shaping,
)
