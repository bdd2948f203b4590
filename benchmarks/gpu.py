"""The CUDA tests, the BCCD recipe and every GPU figure, beside AlexeyAB's Darknet if it is given.

    python benchmarks/gpu.py FOLDER --darknet cudnn/libdarknet.so --darknet-half half/libdarknet.so

FOLDER is searched for the definitions, dog.jpg, and BCCD: its obj.data, bccd.cfg and
yolo-fastest-1.1.conv.109. Darknet is built with GPU=1 CUDNN=1 LIBSO=1, and for float16 also with
CUDNN_HALF=1; its program is looked for beside its library. What the time does not allow is skipped
and named. The exit status is 1 if anything fails or is skipped.
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import timeit
import traceback
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import nets
import numpy as np
import torch
from contest import compete

import darkroast

NETS = "yolo-fastest-1.1", "yolov4-tiny", "yolov4"
PARTS = "tests", "recipe", "forward", "training"
PRECISIONS = "float32", "float16"
ROOT = Path(__file__).resolve().parent.parent


def python(*words, cwd):
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=seconds_left())
    if done.returncode:
        raise RuntimeError(
            f"{' '.join(command)} failed:\n{done.stdout[-6000:]}{done.stderr[-2000:]}"
        )
    return done.stdout


def seconds_left():
    return 60 * arguments.minutes - (time.monotonic() - started)


def tests():
    workers = ["-n", min(os.cpu_count(), 6)] if importlib.util.find_spec("xdist") else []
    return python("-m", "pytest", "-m", "cuda", "--tb=line", *workers, cwd=ROOT).splitlines()[-1]


def bccd():
    return nets.find(arguments.folder, "bccd/obj.data")


def recipe(*flags):
    cfg, start = (nets.find(arguments.folder, n) for n in ("bccd.cfg", "yolo-fastest-1.1.conv.109"))
    out, common = (
        Path(tempfile.mkdtemp(dir=scratch)),
        ["--data", bccd(), "--device", arguments.device],
    )
    python(
        "-m",
        "darkroast",
        "train",
        cfg,
        *common,
        "--weights",
        start,
        "--out",
        out,
        "--seed",
        0,
        *flags,
        cwd=out,
    )
    scores = python(
        "-m", "darkroast", "eval", cfg, "bccd_final.weights", *common, "--json", cwd=out
    )
    return f"mAP50 {json.loads(scores)['map']:.3f}"


def best_seconds(work, calls=1):
    """After the calls that tune and capture."""
    for _ in range(3):
        work()
    return min(timeit.repeat(work, number=calls, repeat=arguments.rounds)) / calls


def library_for(precision):
    return arguments.darknet if precision == "float32" else arguments.darknet_half


def beside(ours, theirs):
    text = f"{ours * 1e3:.2f} ms"
    return f"{text}, Darknet {theirs * 1e3:.2f} ms, {theirs / ours:.2f}x" if theirs else text


def forward(name, batch, precision):
    """On both sides from the host's floats to the heads' outputs on the host."""
    _, job = nets.prepare(arguments.folder, scratch, name, batch)
    net = darkroast.load(
        job["definition"], job["weights"], device=arguments.device, precision=precision
    )
    x = np.load(job["input"])
    ours, theirs = best_seconds(partial(net.forward, x), 5), None
    if library := library_for(precision):
        last = list(net.forward(x).values())[-1]
        job |= {"darknet": library, "last_size": last.size, "threads": 1}
        references = [last] if precision == "float32" else None  # two roundings do not agree
        theirs = compete({"darknet": sys.executable}, job, arguments.rounds, references)["darknet"][
            0
        ]
    return beside(ours, theirs)


def training(name, precision):
    _, job = nets.prepare(arguments.folder, scratch, name, arguments.batch)
    cfg = Path(job["definition"])
    # One size, and a rate that keeps seeded weights finite. Darknet has mosaic only with OpenCV.
    text = nets.with_keys(cfg.read_text(), burn_in=0, learning_rate=1e-9, mosaic=0)
    cfg.write_text(text := text.replace("random=1", "random=0"))
    x = np.load(job["input"])
    options = {"device": arguments.device, "precision": precision, "weights": job["weights"]}
    truth = np.tile([0.5, 0.5, 0.2, 0.3, 1], (len(x), 1, 1))
    bare = best_seconds(darkroast.Solver(cfg, data=[(x, truth)], **options).step)
    cfg.write_text(nets.with_keys(text, mosaic=1))
    solver = darkroast.Solver(cfg, data=pictures(), test_interval=0, **options)
    fed = best_seconds(partial(solver.step, 4 * arguments.rounds)) / (4 * arguments.rounds)
    del solver
    torch.cuda.empty_cache()
    theirs = None
    if program := nets.darknet_program(library_for(precision)):
        # Darknet trains in float16 only after the warm-up, and with a loss scale.
        cfg.write_text(nets.with_keys(text, loss_scale=128) if precision == "float16" else text)
        dog = nets.find(arguments.folder, "dog.jpg")
        theirs = nets.darknet_step(
            program, job | {"threads": os.cpu_count()}, dog, 2 * arguments.rounds
        )
    return f"{beside(bare, theirs)}; from JPEGs with mosaic, {bare / fed:.2f} of that rate"


def pictures():
    """BCCD's, as a dataset of the stock nets' 80 classes."""
    if not (folder := scratch / "bccd").exists():
        shutil.copytree(bccd().parent, folder)
    (data := folder / "stock.data").write_text(
        f"classes=80\ntrain=train.txt\nsavelast=99999\nbackup={folder}\n"
    )
    return data


def attempt(title, work):
    """Print one line, and return whether all went well."""
    if seconds_left() < 15:
        print(f"{title}: skipped for lack of time", flush=True)
        return False
    try:
        print(f"{title}: {work()}", flush=True)
    except Exception:
        print(f"{title}: FAILED\n{traceback.format_exc()}", flush=True)
        return False
    return True


def main():
    is_cuda = arguments.device.startswith("cuda")
    name = torch.cuda.get_device_name(arguments.device) if is_cuda else arguments.device
    print(f"{name}, PyTorch {torch.__version__}")
    untimed, timed = {}, {}
    if "tests" in arguments.parts:
        untimed["CUDA tests"] = tests
    if "recipe" in arguments.parts:
        untimed["BCCD, float32"] = recipe
        untimed["BCCD, mixed precision"] = partial(recipe, "--mixed-precision")
    for name in arguments.nets:
        for precision in arguments.precisions:
            for batch in (1, arguments.batch) if "forward" in arguments.parts else ():
                timed[f"{name}, {precision}, forward at batch {batch}"] = partial(
                    forward, name, batch, precision
                )
            if "training" in arguments.parts:
                timed[f"{name}, {precision}, training at batch {arguments.batch}"] = partial(
                    training, name, precision
                )
    with ThreadPoolExecutor() as pool:
        outcomes = list(pool.map(attempt, untimed, untimed.values()))
    # Otherwise cuDNN would give Darknet's float32 convolutions to TF32.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    outcomes += map(attempt, timed, timed.values())
    return not all(outcomes)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--darknet", type=os.path.abspath, help="libdarknet.so, for float32")
    parser.add_argument("--darknet-half", type=os.path.abspath, help="libdarknet.so, for float16")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--nets", nargs="+", choices=NETS, default=NETS)
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--minutes", type=float, default=8)
    arguments, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        sys.exit(main())
