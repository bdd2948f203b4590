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
from typing import Any

import numpy as np

from darkroast.engines.native.code import Code
from darkroast.engines.native.jit import VIEW_FIELDS, Function, compiler
from darkroast.engines.native.memory import Block, aligned_zeros, in_a_row
from darkroast.engines.native.plan import LINE, Argument, Region, Step, View, round_up

_SPINS = 256  # before a waiting thread offers its core to others
_GIVE_WAY = ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value


def _work(code: Code, a: Any) -> None:
    """`code.task` is the thread's number. A step has a counter for each share, and one of all."""
    for _ in code.flushing_denormals():
        for step in code.range(a.count):
            kernel, arguments = a.steps.pointer(step * 3), a.steps.pointer(step * 3 + 1)
            tasks, done = a.steps[step * 3 + 2], a.counters + step * (a.threads + 1) * LINE
            for turn in code.range(a.threads):
                with code.when(done.shared() < tasks):
                    owner = (code.task + turn) % a.threads
                    first, end = tasks * owner // a.threads, tasks * (owner + 1) // a.threads
                    begun = done + (owner + 1) * LINE
                    task, finished = (code.variable(n) for n in (begun.count_up(), code.int(0)))
                    for _ in code.repeat_while(lambda: first + task.value < end):  # noqa: B023
                        kernel.call(arguments, first + task.value, code.scratch)
                        task.value, finished.value = begun.count_up(), finished.value + 1
                    done.count_up(finished.value)
            spins = code.variable(code.int(0))
            for _ in code.repeat_while(lambda: done.shared() < tasks):  # noqa: B023
                code.pause()
                spins.value += 1
                with code.when(spins.value > _SPINS):
                    a.give_way.call()


@cache
def _helpers(process: int, count: int) -> ThreadPoolExecutor:
    """A forked process has none of its parent's threads, so it gets its own."""
    return ThreadPoolExecutor(count, "darkroast-engine")


class Schedule:
    """Steps that are compiled, and bound to memory. One run at a time."""

    def __init__(self, steps: Sequence[Step], place: Callable[[Region], int], threads: int) -> None:
        def words(argument: Argument) -> list[int]:
            if isinstance(argument, View):
                start = place(argument.region) + 4 * argument.offset
                return [start, *(getattr(argument, name) for name in VIEW_FIELDS)]
            if isinstance(argument, Region):
                return [place(argument)]
            return [argument if isinstance(argument, int) else argument.ctypes.data]

        records = [
            np.array([word for x in step.arguments.values() for word in words(x)], np.int64)
            for step in steps
        ]
        rows = [(compiler().address(s), r.ctypes.data, s.tasks) for s, r in zip(steps, records)]
        self._table, self._threads = np.array(rows, np.int64), threads
        self._alive = steps, records, place
        size = round_up(max((step.scratch for step in steps), default=0) + 1, LINE)
        self._scratch = aligned_zeros(threads * size).reshape(threads, size)
        pointers = dict.fromkeys(["steps", "counters", "give_way"], self._table)
        work = Step(_work, {}, {"count": 0, "threads": 0, **pointers}, threads)
        self._work = Function(compiler().address(work))

    def run(self) -> None:
        # New counters, as a helper that is late for the last run must find its tasks all taken.
        count, threads = len(self._table), self._threads
        counters = np.zeros(count * (threads + 1) * LINE, np.float32)
        record = [count, threads, self._table.ctypes.data, counters.ctypes.data, _GIVE_WAY]
        shared = np.array(record, np.int64), counters
        with suppress(RuntimeError):  # no thread can start, and this one does it all
            for thread in range(1, threads):
                _helpers(os.getpid(), threads - 1).submit(self._take_part, thread, *shared)
        self._take_part(0, *shared)

    def _take_part(self, thread: int, record: Any, counters: object) -> None:
        self._work(record.ctypes.data, thread, self._scratch[thread].ctypes.data)


def run_now(steps: Sequence[Step], threads: int = 1) -> Block:
    """Run steps once, and give the memory of their regions."""
    memory = Block(in_a_row(region for step in steps for region in step.regions()))
    Schedule(steps, memory.address, threads).run()
    return memory
