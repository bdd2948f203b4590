"""Eight threads share one network, then a forked pool does, and all must give one thread's answers.

python benchmarks/serving.py DEFINITION WEIGHTS PICTURES [--engine native] [--seconds 60]
"""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import darkroast

THREADS, SIDES = 8, (160, 224, 320)


def answer(index):
    """Detections for a picture, or the outputs at another input size."""
    if index < len(pictures):
        found = net.detect(pictures[index])
        return np.column_stack([found.boxes / max(found.size), found.scores, found.classes])
    side = SIDES[index - len(pictures)]
    x = np.random.default_rng(side).random((1, 3, side, side), np.float32)
    return np.concatenate([y.ravel() for y in net.forward(x).values()])


def is_right(index):
    found = answer(index)
    return found.shape == expected[index].shape and np.allclose(found, expected[index], 1e-4, 1e-4)


def keep_asking(seed):
    random, end, results = np.random.default_rng(seed), time.monotonic() + arguments.seconds, []
    while time.monotonic() < end:
        results.append(is_right(random.integers(len(expected))))
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "definition", "weights", "pictures":
        parser.add_argument(name)
    parser.add_argument("--engine", default="auto")
    parser.add_argument("--seconds", type=float, default=60)
    arguments = parser.parse_args()
    net = darkroast.load(arguments.definition, arguments.weights, engine=arguments.engine)
    pictures = sorted(Path(arguments.pictures).glob("*.jpg"))
    expected = [answer(index) for index in range(len(pictures) + len(SIDES))]
    with ThreadPoolExecutor(THREADS) as threads:
        shared = [x for results in threads.map(keep_asking, range(THREADS)) for x in results]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        forked = pool.map(is_right, [*range(len(expected))] * 4)
    for title, results in ("threads", shared), ("a forked pool", forked):
        print(f"{net.engine}, {title}: {sum(results)} of {len(results)} answers are right")
    sys.exit(not all(shared + forked))
