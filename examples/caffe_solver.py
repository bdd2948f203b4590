"""A Darknet net under Caffe's Adam, from a solver.prototxt whose `net` is a cfg.

It learns to blur, from batches that we make, and writes its files to the folder `blur`.
"""

from pathlib import Path

import numpy as np

import darkroast

CFG = """[net]
width=8
height=8
channels=1

[convolutional]
filters=1
size=2
activation=linear

[cost]
type=sse
"""
SOLVER = """net: "blur.cfg"
type: "Adam"
base_lr: 0.05
momentum: 0.9
lr_policy: "poly"
power: 1
max_iter: 200
snapshot_prefix: "blur/run"
"""


def batches():
    random = np.random.default_rng(0)
    while True:
        x = random.standard_normal((8, 1, 8, 8))
        yield x, (x[..., 1:, 1:] + x[..., 1:, :-1] + x[..., :-1, 1:] + x[..., :-1, :-1]) / 4


folder = Path("blur")
folder.mkdir(exist_ok=True)
(folder / "blur.cfg").write_text(CFG)
(folder / "solver.prototxt").write_text(SOLVER)
darkroast.Solver(folder / "solver.prototxt", data=batches(), seed=0).solve()

_, kernel = darkroast.load(folder / "blur.cfg", folder / "run_iter_200.weights").params["0"]
print("learned kernel:", *(f"{value:.2f}" for value in kernel.ravel()))
