"""The training loop. It knows no file format: a `Trainable` gives it losses and tests."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, Protocol

import torch
from torch import Tensor

from darkroast.errors import Error
from darkroast.solver import events
from darkroast.solver.optimiser import Optimiser
from darkroast.solver.parameters import Parameters
from darkroast.solver.ranks import Ranks
from darkroast.solver.settings import Settings
from darkroast.solver.signals import Requests


class Trainable(Protocol):
    parameters: Parameters

    def run_pass(self, iteration: int, index: int, *, backward: bool, observe: bool) -> Tensor:
        """Run on the next batch, add to the gradients, and return the loss."""

    def last_outputs(self) -> Mapping[str, Any]: ...

    def magnitudes(self) -> Sequence[events.Magnitude]:
        """Of the last pass, if it was observed."""

    def first_not_finite(self) -> str:
        """Where the iteration just run first produced NaN or infinity."""

    def after_update(self, iteration: int) -> None: ...

    def test(self, iteration: int) -> events.Tested: ...


class Saver(Protocol):
    def write(self, iteration: int, settings: Settings) -> Sequence[str]:
        """Save the run, and return the paths written."""


class Loop:
    def __init__(
        self, settings: Settings, job: Trainable, optimiser: Optimiser, saver: Saver, ranks: Ranks
    ) -> None:
        self.settings, self.job, self.optimiser = settings, job, optimiser
        self.ranks, self._saver = ranks, saver
        self.iteration = 0  # the updates made so far
        self.listeners: list[events.Listener] = []
        self.requests = Requests()
        self.stopped = False
        self._recent: deque[float] = deque()
        self._saved_at: int | None = None

    def step(self, count: int) -> list[float]:
        self._recent, self.stopped = deque(maxlen=self.settings.average_loss), False
        losses: list[float] = []
        while len(losses) < count and not self.stopped:
            losses.append(self._iterate())
        return losses

    def solve(self) -> list[float]:
        settings = self.settings
        losses = self.step(settings.max_iter - self.iteration)
        is_done = self.iteration >= settings.max_iter
        if (settings.snapshot_after_train or self.stopped) and self._saved_at != self.iteration:
            self.snapshot()
        if is_done:
            if settings.closing_pass and _is_due(self.iteration, settings.display):
                loss = self.job.run_pass(self.iteration, 0, backward=False, observe=False).item()
                self._recent.append(loss)
                self.tell(events.ClosingLoss(self.iteration, loss, fmean(self._recent)))
            if _is_due(self.iteration, settings.test_interval) or (
                settings.test_interval and settings.test_after_train
            ):
                self._test_on_leader()
        return losses

    def test(self, *, is_scheduled: bool = False) -> events.Tested:
        tested = replace(self.job.test(self.iteration), is_scheduled=is_scheduled)
        self.tell(tested)
        return tested

    def snapshot(self) -> Sequence[str]:
        self._saved_at = self.iteration
        if not self.ranks.leads:
            return []
        paths = self._saver.write(self.iteration, self.settings)
        self.tell(events.Saved(self.iteration, paths))
        return paths

    def tell(self, event: events.Event) -> None:
        for listener in self.listeners:
            listener(event)

    def _test_on_leader(self) -> None:
        if self.ranks.leads:
            self.test(is_scheduled=True)

    def _iterate(self) -> float:
        settings, t = self.settings, self.iteration
        if _is_due(t, settings.test_interval) and (t or settings.test_initialization):
            self._test_on_leader()
        self.tell(events.Started(t))
        is_displayed = _is_due(t, settings.display)
        observe = is_displayed and settings.debug_info
        gradient, last = self.job.parameters.gradient.zero_(), settings.iter_size - 1
        losses = [
            self.job.run_pass(t, index, backward=True, observe=observe and index == last)
            for index in range(settings.iter_size)
        ]
        self.ranks.average(gradient)
        self.tell(events.GradientsReady(t))
        loss, norm, requests = self._summarise(torch.stack(losses).mean())
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise Error(
                f"training stopped in iteration {t + 1}: {self.job.first_not_finite()}",
                hint=(
                    "lower the learning rate or lengthen the warm-up, and resume from the last "
                    "snapshot, which is intact"
                ),
            )
        magnitudes = self.job.magnitudes() if observe else ()
        # Caffe clips the sum over the passes, before averaging it and before the decay.
        limit = settings.clip_gradients
        scale = limit / norm if limit is not None and norm > limit else 1
        rate = settings.schedule(t)
        self.optimiser.apply(settings, rate, t + 1, scale / settings.iter_size)
        self.iteration += 1
        self.job.after_update(self.iteration)
        self._recent.append(loss)
        outputs = self.job.last_outputs() if is_displayed else {}
        self.tell(
            events.Updated(
                t, loss, fmean(self._recent), rate, norm, is_displayed, outputs, magnitudes
            )
        )
        if _is_due(self.iteration, settings.snapshot) or requests.snapshot:
            self.snapshot()
        self.stopped = requests.stop
        return loss

    def _summarise(self, loss: Tensor) -> tuple[float, float, Requests]:
        """All that the host needs of an iteration, in its one wait for the device and the
        others.
        """
        asked = Requests(self.requests.stop, self.requests.snapshot)
        norm = self.job.parameters.gradient_norm().to(loss.device)
        flags = torch.tensor([asked.stop, asked.snapshot], dtype=norm.dtype).to(
            loss.device, non_blocking=True
        )
        mean, size, stop, snapshot = self.ranks.average(
            torch.cat([torch.stack([loss.to(norm.dtype), norm]), flags])
        ).tolist()
        if asked.stop:
            self.requests.stop = False
        if asked.snapshot:
            self.requests.snapshot = False
        return mean, size, Requests(stop > 0, snapshot > 0)


def _is_due(iteration: int, interval: int) -> bool:
    return interval > 0 and iteration % interval == 0
