"""One set of weights for any picture size: an [spp] classifier that tells stripes apart.

It writes its project to the folder `stripes`.
"""

from pathlib import Path

import numpy as np
from PIL import Image

import darkroast

CFG = """[net]
width=32
height=32
channels=1
# Train at sizes up to 1.5 times larger and smaller, in steps of 8.
random=1.5
resize_step=8
batch=8
learning_rate=0.02
max_batches=120

[convolutional]
filters=8
size=3
pad=1
activation=leaky

[spp]
pyramid_height=2
pool=max

[connected]
output=2
activation=linear

[softmax]
"""
NAMES = ["across", "down"]
random = np.random.default_rng(0)


def stripes(name, height, width):
    rows, columns = np.mgrid[:height, :width]
    wave = np.sin(
        (rows if name == "across" else columns) * random.uniform(0.6, 1.2) + random.uniform(0, 6)
    )
    return (127 + 80 * wave + random.normal(0, 10, wave.shape)).astype(np.uint8)


folder = Path("stripes")
for name in NAMES:
    (folder / "train" / name).mkdir(parents=True, exist_ok=True)
    for index in range(20):
        Image.fromarray(stripes(name, 48, 48)).save(folder / "train" / name / f"{index}.png")
(folder / "spp.cfg").write_text(CFG)

# A folder with one subfolder for each class is a dataset.
darkroast.Solver(folder / "spp.cfg", data=folder / "train", out=folder, seed=0).solve()

for engine in ("onnxruntime", "torch"):
    net = darkroast.load(
        folder / "spp.cfg", folder / "spp_final.weights", names=NAMES, engine=engine
    )
    for size in (20, 20), (37, 64), (120, 90):
        print(engine, size, *(net.classify(stripes(name, *size)).names[0] for name in NAMES))
