"""Training batches, each a pure function of the seed and its index.

That makes a resumed run exact, and lets threads and processes share the work without talking.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np

from darkroast.data.augmentation import Augmentation
from darkroast.data.classifier_views import classifier_example
from darkroast.data.detector_views import detector_example
from darkroast.data.distortions import random_scale
from darkroast.data.samples import Sample
from darkroast.data.shard import Shard
from darkroast.errors import Error
from darkroast.graph.core import Array
from darkroast.images.fitting import Size

_ITERATIONS_PER_SIZE = 10
_ORDER, _SIZE, _VIEW = range(3)  # keep the streams of random numbers apart


@dataclass(frozen=True)
class PictureBatches:
    samples: Sequence[Sample]
    options: Augmentation
    shape: tuple[int, ...]  # rows, channels, height, width
    classes: int | None  # a classifier's; None for a detector
    passes: int  # in one iteration
    max_iter: int
    shard: Shard

    def __call__(self, index: int) -> tuple[Array, Array]:
        rows, channels, _, declared_width = self.shape
        width, height = size = self.size(index // self.passes)
        zoom = width / declared_width
        options = replace(
            self.options,
            min_crop=round(self.options.min_crop * zoom),
            max_crop=round(self.options.max_crop * zoom),
        )
        x, truths = np.empty((rows, channels, height, width), np.float32), []
        for row, position in enumerate(self.shard.positions(index, rows).tolist()):
            epoch, turn = divmod(position, len(self.samples))
            sample = self.samples[self.shard.order(len(self.samples), _ORDER, epoch)[turn]]
            x[row], truth = self._example(
                sample, size, options, np.random.default_rng([self.shard.seed, _VIEW, position])
            )
            truths.append(truth)
        if self.classes is not None:
            return x, np.stack(truths)
        padded = np.zeros((rows, max(1, *map(len, truths)), 6), np.float32)
        for target, boxes in zip(padded, truths):
            target[: len(boxes)] = boxes
        return x, padded if options.mixup else padded[..., :5]

    def _example(
        self, sample: Sample, size: Size, options: Augmentation, random: np.random.Generator
    ) -> tuple[Array, Array]:
        def other() -> Sample:
            return self.samples[int(random.integers(len(self.samples)))]

        if self.classes is None:
            return detector_example(sample, other, self.shape[1], size, options, random)
        return classifier_example(sample, other, self.shape[1], size, options, random, self.classes)

    def size(self, iteration: int) -> Size:
        """The input's size. Every process draws the same."""
        options, (_, _, height, width) = self.options, self.shape
        if not options.multi_scale:
            return width, height
        period = iteration // _ITERATIONS_PER_SIZE
        random, left = (
            np.random.default_rng([self.shard.seed, _SIZE, period]),
            self.max_iter - period * _ITERATIONS_PER_SIZE,
        )
        if options.fixed_scales:
            side = 608 if left <= 200 else 32 * int(random.integers(10, 20))
            return side, side
        # The largest comes first, so that a lack of memory shows at once, and last, to end on.
        is_last = left <= 100 and self.classes is None
        factor = (
            options.multi_scale
            if not period or is_last
            else random_scale(random, options.multi_scale)
        )
        step = options.resize_step
        new_width, new_height = (int(factor * side / step + 1.5) * step for side in (width, height))
        return (
            (width, height)
            if factor < 1 and (new_width > width or new_height > height)
            else (new_width, new_height)
        )


class GivenBatches:
    """The caller's batches, over and over."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._batches, self._position = batches, 0
        self._items = self._cycle()

    def _cycle(self) -> Iterator[Any]:
        while True:
            count = 0
            for count, batch in enumerate(self._batches, 1):  # noqa: B007
                yield batch
            if not count:
                raise Error(
                    "the batches have run out",
                    hint="give a list, or a generator with one for every pass",
                )

    def __call__(self, index: int) -> Any:
        if isinstance(self._batches, Sequence) and self._batches:
            return self._batches[index % len(self._batches)]
        if index < self._position and not isinstance(self._batches, Iterator):
            self._items, self._position = self._cycle(), 0
        # An iterator is taken to stand where the caller wants it; anything else is wound on.
        skip = 0 if isinstance(self._batches, Iterator) else index - self._position
        self._position = index + 1
        return next(islice(self._items, skip, None))
