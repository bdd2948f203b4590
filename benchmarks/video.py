"""The rate of `stream` on a 720p file, beside those of decoding alone and detecting alone.

python benchmarks/video.py DEFINITION WEIGHTS VIDEO [--make-from PICTURE] [--rounds 3]

With --make-from, VIDEO is first written: a pan over the picture, in H.264 at 4 Mbit/s.
"""

import argparse
import statistics
import time
from itertools import islice

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from PIL import Image

import darkroast

FRAMES, WIDTH, HEIGHT = 200, 1280, 720


def make(path, picture):
    scene = np.asarray(
        Image.open(picture).convert("RGB").resize((WIDTH + 2 * FRAMES, HEIGHT + FRAMES))
    )
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "fast"}, width=WIDTH, height=HEIGHT)
        stream.bit_rate = 4_000_000
        for index in range(FRAMES):
            view = scene[index : index + HEIGHT, 2 * index : 2 * index + WIDTH]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(view))))
        container.mux(stream.encode())


def decoded(path):
    reformatter = VideoReformatter()
    with av.open(path) as container:
        container.streams.video[0].thread_type = "AUTO"
        for frame in container.decode(video=0):
            yield reformatter.reformat(frame, format="rgb24").to_ndarray()


def rate(items):
    start = time.perf_counter()
    return sum(1 for _ in items) / (time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "definition", "weights", "video", "--make-from":
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.make_from:
        make(arguments.video, arguments.make_from)
    net = darkroast.load(arguments.definition, arguments.weights)
    frames = list(islice(decoded(arguments.video), FRAMES))
    net.detect(frames[:8])
    works = {
        "decoding": lambda: decoded(arguments.video),
        "detecting": lambda: map(net.detect, frames),
        "stream": lambda: net.stream(arguments.video),
    }
    rounds = [{name: rate(work()) for name, work in works.items()} for _ in range(arguments.rounds)]
    for name in works:
        print(f"{name}: {statistics.median(rates[name] for rates in rounds):.0f} frames a second")
    shares = [rates["stream"] / min(rates["decoding"], rates["detecting"]) for rates in rounds]
    print(
        f"stream / the slower: {statistics.median(shares):.2f} "
        f"({min(shares):.2f} to {max(shares):.2f})"
    )


if __name__ == "__main__":
    main()
