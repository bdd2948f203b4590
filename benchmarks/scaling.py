"""Time and memory of checking, starting to train, scoring and detecting, at ten times the pictures.

python benchmarks/scaling.py [SMALL_COUNT]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

CFG = (
    "[net]\nwidth=16\nheight=16\nchannels=3\nbatch=8\nmax_batches=1\n"
    "[convolutional]\nfilters=6\nstride=16\n[yolo]\nclasses=1\nanchors=4,4\n"
)
COMMANDS = [
    "check net.cfg list.txt",
    "train net.cfg --data list.txt",
    "eval net.cfg backup/net_final.weights --data tenth.txt",
    "detect net.cfg backup/net_final.weights tenth",
]

small, random, first = int(sys.argv[1]) if sys.argv[1:] else 10_000, np.random.default_rng(0), {}
with tempfile.TemporaryDirectory() as folder:
    os.chdir(folder)
    Path("net.cfg").write_text(CFG)
    for start, count in (0, small), (small, 10 * small):
        for index in range(start, count):
            Image.fromarray(random.integers(0, 256, (16, 16, 3), np.uint8)).save(f"{index}.jpg")
            Path(f"{index}.txt").write_text("0 .5 .5 .2 .2\n")
        for name, size in ("list.txt", count), ("tenth.txt", count // 10):
            Path(name).write_text("".join(f"{index}.jpg\n" for index in range(size)))
        os.makedirs("tenth", exist_ok=True)
        for index in range(start // 10, count // 10):
            os.link(f"{index}.jpg", f"tenth/{index}.jpg")
        for command in COMMANDS:
            began = time.perf_counter()
            process = subprocess.Popen(
                [sys.executable, "-m", "darkroast", *command.split()],
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
            _, status, usage = os.wait4(process.pid, 0)
            seconds, megabytes = cost = time.perf_counter() - began, usage.ru_maxrss / 1024
            growth = np.divide(cost, first.setdefault(command, cost))
            print(
                f"{count}: {command}: status {status}, {seconds:.1f} s ({growth[0]:.1f}x), "
                f"{megabytes:.0f} MB ({growth[1]:.1f}x)"
            )
