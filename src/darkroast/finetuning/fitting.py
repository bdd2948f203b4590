"""Running a solver to a budget: listeners that pace the one loop, test it and keep it safe."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from darkroast.errors import Error
from darkroast.finetuning.budget import Pace, PacedSchedule
from darkroast.finetuning.rollback import Rollback
from darkroast.finetuning.statistics import measure_statistics
from darkroast.solver import events
from darkroast.solver.loop import Diverged
from darkroast.training.solver import Solver, run_of

_TESTS, _LEAST_BETWEEN_TESTS = 5, 150
_AVERAGED_FROM = 0.7  # of the run
_SECONDS_BETWEEN_SNAPSHOTS = 60
_LEAST_PASSES, _MOST_PASSES = 4, 32  # that measure the statistics
_CLEARLY_BETTER = 0.02  # a smaller lead on a few pictures is chance


class Fitting:
    """Any solver whose schedule has a horizon, and whose tests give a score to pick the best by."""

    def __init__(self, solver: Solver, pace: Pace, closing: Callable[[float], float]) -> None:
        """`closing` estimates the caller's seconds after training from those of one test."""
        self._solver, self._run, self._pace, self._closing = solver, run_of(solver), pace, closing
        loop, schedule = self._run.loop, solver.settings.schedule
        self.schedule = partial(pace.fitted, schedule)
        loop.settings = replace(
            loop.settings,
            schedule=PacedSchedule(current=self.schedule),
            max_iter=sys.maxsize,
            test_interval=0,
            snapshot=0,
        )
        self._run.snapshots.average.keep_from(None)
        self._rollback = Rollback(self._run, pace.progress)
        self._saved_at = pace.seconds()
        self._pass_seconds = self._test_seconds = 0.0
        loop.listeners[:0] = [self._rollback, self._listen]

    def train(self) -> bool:
        """Return whether the budget was used up. If not, the run was stopped and saved."""
        loop, progress = self._run.loop, self._pace.progress
        limit = self._pace.budget.iterations
        progress.is_finished |= limit is not None and loop.iteration >= limit
        if not progress.is_finished:
            self._take_bearings()
        while not progress.is_finished:
            try:
                self._solver.solve()
                break
            except Diverged as error:
                loop.requests.stop &= not self._pace.is_last
                self._rollback.go_back(error)
        return progress.is_finished

    def choose_weights(self) -> str:
        """Leave the best weights in the network, and say which they are."""
        run = self._run
        if not run.loop.iteration:
            return "the starting weights"
        which = "the averaged weights" if run.snapshots.average.values else "the last weights"
        run.snapshots.average.adopt()
        self._measure_statistics()
        tested, best = run.job.test(run.loop.iteration), run.snapshots.best_score
        run.loop.tell(tested)
        if best is None or best <= (tested.best_by or 0) + _CLEARLY_BETTER:
            return which
        run.job.session.load_weights([f"{run.snapshots.folder.prefix}_best.weights"], whole=True)
        return "the weights of an earlier test, which scored better than the last"

    def _take_bearings(self) -> None:
        """Find the loss and the score to improve on, and how long the closing work will take."""
        job, pace, iteration = self._run.job, self._pace, self._run.loop.iteration
        rewind, losses = job.bookmark(), []
        for _ in range(2):
            start = pace.seconds()
            losses.append(job.run_pass(iteration, 0, backward=False, observe=False).item())
            self._pass_seconds = pace.seconds() - start
        rewind()
        if not iteration:
            if not all(abs(loss) < sys.float_info.max for loss in losses):
                raise Error(f"before any training, {job.first_not_finite()}")
            pace.progress.first_loss = max(losses)
        self._test(is_scheduled=not iteration)

    def _listen(self, event: events.Event) -> None:
        pace, progress, loop = self._pace, self._pace.progress, self._run.loop
        if isinstance(event, events.Started):
            between = max(pace.horizon // _TESTS, _LEAST_BETWEEN_TESTS)
            if progress.tested_at + between <= event.iteration <= pace.horizon - between // 2:
                self._measure_statistics()
                self._test(is_scheduled=True)
                progress.tested_at = event.iteration
            own = self._passes() * self._pass_seconds + self._test_seconds
            pace.reserve = own + self._closing(self._test_seconds)
            pace.begin(event.iteration)
            if pace.share(event.iteration) >= _AVERAGED_FROM:
                self._run.snapshots.average.keep_from(event.iteration)
            loop.requests.stop |= pace.is_last
            loop.requests.snapshot |= pace.seconds() > self._saved_at + _SECONDS_BETWEEN_SNAPSHOTS
        elif isinstance(event, events.Updated):
            progress.is_finished = pace.is_last
        elif isinstance(event, events.Saved):
            progress.seconds = self._saved_at = pace.seconds()

    def _passes(self) -> int:
        return min(max(self._run.loop.iteration // 8, _LEAST_PASSES), _MOST_PASSES)

    def _measure_statistics(self) -> None:
        start, passes = self._pace.seconds(), self._passes()
        measure_statistics(self._run.job, self._run.loop.iteration, passes)
        self._pass_seconds = (self._pace.seconds() - start) / passes

    def _test(self, *, is_scheduled: bool) -> None:
        start, loop = self._pace.seconds(), self._run.loop
        loop.tell(replace(self._run.job.test(loop.iteration), is_scheduled=is_scheduled))
        self._test_seconds = self._pace.seconds() - start
