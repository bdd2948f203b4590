"""Running a list of steps on several threads, without returning to Python between them.

Each thread has its share of a step's tasks, and then takes what the others have not begun. It
waits only for tasks that are under way, so a thread that starts late, or never, delays nobody.
"""

import ctypes
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache

import numpy as np

from darkroast.engines.native.arguments import regions, words
from darkroast.engines.native.code import Code, Int, Pointer
from darkroast.engines.native.jit import Function, compiler
from darkroast.engines.native.memory import Block, aligned_zeros, in_a_row
from darkroast.engines.native.plan import LINE, Region, Step, View, round_up
from darkroast.graph.core import Array

_SPINS = 256  # before a waiting thread offers its core to others
_GIVE_WAY = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


def _work(
    code: Code, count: Int, threads: Int, steps: Pointer, counters: Pointer, give_way: Pointer
) -> None:
    """`code.task` is the thread's number. A step has a counter for each share, and one of all."""
    for _ in code.flushing_denormals():
        for step in code.range(count):
            kernel, arguments = steps.pointer(step * 3), steps.pointer(step * 3 + 1)
            tasks, done = steps[step * 3 + 2], counters + step * (threads + 1) * LINE
            for turn in code.range(threads):
                with code.when(done.load_acquire() < tasks):
                    owner = (code.task + turn) % threads
                    first, end = tasks * owner // threads, tasks * (owner + 1) // threads
                    begun = done + (owner + 1) * LINE
                    task, finished = (code.variable(n) for n in (begun.fetch_add(), code.int(0)))
                    for _ in code.repeat_while(lambda: first + task.value < end):  # noqa: B023
                        kernel.call(arguments, first + task.value, code.scratch)
                        task.value, finished.value = begun.fetch_add(), finished.value + 1
                    done.fetch_add(finished.value)
            spins = code.variable(code.int(0))
            for _ in code.repeat_while(lambda: done.load_acquire() < tasks):  # noqa: B023
                code.pause()
                spins.value += 1
                with code.when(spins.value > _SPINS):
                    give_way.call()


@cache
def _helpers(process: int, count: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so it gets its own."""
    return ThreadPoolExecutor(count, "darkroast-engine")


class BoundSteps:
    """Steps that are compiled, and bound to memory. One run at a time."""

    def __init__(self, steps: Sequence[Step], place: Callable[[Region], int], threads: int) -> None:
        self._place = place
        records = [self._record(step) for step in steps]
        rows = [(compiler().address(s), r.ctypes.data, s.tasks) for s, r in zip(steps, records)]
        self._table, self._threads = np.array(rows, np.int64), threads
        self._alive = steps, records
        size = round_up(max((step.scratch for step in steps), default=0) + 1, LINE)
        self._scratch = aligned_zeros(threads * size).reshape(threads, size)
        self._work = Function(compiler().address(self._new_run()))

    def _record(self, step: Step) -> Array:
        def number(word: int | View | Region | Array) -> int:
            if isinstance(word, View):
                return self._place(word.region) + 4 * word.offset
            if isinstance(word, Region):
                return self._place(word)
            return word.ctypes.data if isinstance(word, np.ndarray) else word

        return np.array([number(word) for word in words(step)], np.int64)

    def _new_run(self) -> Step:
        # New counters, as a helper that is late for the last run must find its tasks all taken.
        count, threads = len(self._table), self._threads
        counters = np.zeros(count * (threads + 1) * LINE, np.float32)
        arguments = {"count": count, "threads": threads, "steps": self._table}
        return Step(_work, {**arguments, "counters": counters, "give_way": _GIVE_WAY}, threads)

    def run(self) -> None:
        run, threads = self._new_run(), self._threads
        shared = self._record(run), run
        with suppress(RuntimeError):  # no thread can start, and this one does it all
            for thread in range(1, threads):
                _helpers(os.getpid(), threads - 1).submit(self._take_part, thread, *shared)
        self._take_part(0, *shared)

    def _take_part(self, thread: int, record: Array, run: Step) -> None:
        self._work(record.ctypes.data, thread, self._scratch[thread].ctypes.data)


def run_now(steps: Sequence[Step], threads: int = 1) -> Block:
    """Run steps once, and give the memory of their regions."""
    memory = Block(in_a_row(region for step in steps for region in regions(step)))
    BoundSteps(steps, memory.address, threads).run()
    return memory
