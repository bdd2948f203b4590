"""Initial values that both formats use."""

import numpy as np

from darkroast.graph.core import Filler


def constant(value: float) -> Filler:
    return lambda shape, _: np.full(shape, value, np.float32)


def uniform(low: float, high: float) -> Filler:
    return lambda shape, random: random.random(shape, np.float32) * (high - low) + low


def normal(mean: float, deviation: float) -> Filler:
    return lambda shape, random: random.standard_normal(shape, np.float32) * deviation + mean
