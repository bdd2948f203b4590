"""The memory of following a live stream that is broken and restarted, on Linux.

python benchmarks/live.py DEFINITION WEIGHTS [--frames 10000]

Another process serves H.264 in MPEG-TS on loopback. It is killed every 2,500 frames, and
started again two seconds later.
"""

import argparse
import multiprocessing
import resource
import socket
import threading
import time
from contextlib import suppress
from itertools import count, islice
from pathlib import Path

import av
import numpy as np

import darkroast

RATE, BREAK_EVERY = 150, 2500


def serve(port, ready):
    with socket.create_server(("127.0.0.1", port)) as listener:
        ready.set()
        client = listener.accept()[0]
    client.recv(4096)
    client.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
    scene = (
        np.random.default_rng(0).integers(0, 256, (15, 20, 3), np.uint8).repeat(16, 0).repeat(16, 1)
    )
    with suppress(OSError), av.open(client.makefile("wb", 0), "w", "mpegts") as container:
        options = {"preset": "ultrafast", "tune": "zerolatency"}
        stream = container.add_stream("libx264", RATE, options, width=320, height=240)
        start = time.monotonic()
        for index in count():
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(scene, index, 1))))
            time.sleep(max(0, start + index / RATE - time.monotonic()))


def start_server(port, servers):
    spawn = multiprocessing.get_context("spawn")
    ready = spawn.Event()
    servers.append(spawn.Process(target=serve, args=(port, ready), daemon=True))
    servers[-1].start()
    ready.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("definition")
    parser.add_argument("weights")
    parser.add_argument("--frames", type=int, default=10_000)
    arguments = parser.parse_args()
    net, servers = darkroast.load(arguments.definition, arguments.weights), []
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    start_server(port, servers)
    frames = islice(net.stream(f"http://127.0.0.1:{port}"), arguments.frames)
    for done, frame in enumerate(frames, 1):
        if done % 1000 == 0:
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            resident, dropped = pages * resource.getpagesize() / 2**20, frame.index + 1 - done
            print(f"{done} frames, {dropped} dropped, at {frame.time:.0f} s: {resident:.1f} MiB")
        if done % BREAK_EVERY == 0 and done < arguments.frames:
            servers[-1].kill()
            threading.Timer(2, start_server, (port, servers)).start()


if __name__ == "__main__":
    main()
