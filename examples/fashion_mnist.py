"""Unpack Fashion-MNIST into a Darknet project, and into lists for `convert_imageset`.

    python examples/fashion_mnist.py /usr/share/datasets/fashion-mnist fashion

The first folder holds the four `*-ubyte.gz` files, as Debian's dataset-fashion-mnist installs them.
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from PIL import Image

NAMES = ["top", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot"]

source, target = map(Path, sys.argv[1:])
for split, stem in ("train", "train"), ("valid", "t10k"):
    pictures = gzip.decompress((source / f"{stem}-images-idx3-ubyte.gz").read_bytes())[16:]
    labels = gzip.decompress((source / f"{stem}-labels-idx1-ubyte.gz").read_bytes())[8:]
    paths = [f"{split}/{NAMES[label]}/{index}.png" for index, label in enumerate(labels)]
    for path, pixels in zip(paths, np.frombuffer(pictures, np.uint8).reshape(-1, 28, 28)):
        (target / path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(target / path)
    (target / f"{split}.txt").write_text("".join(f"{path}\n" for path in paths))
    (target / f"{split}_labelled.txt").write_text(
        "".join(f"{p} {n}\n" for p, n in zip(paths, labels))
    )
(target / "labels.txt").write_text("\n".join(NAMES) + "\n")
(target / "fashion.data").write_text(
    "classes=10\ntrain=train.txt\nvalid=valid.txt\nlabels=labels.txt\n"
)
