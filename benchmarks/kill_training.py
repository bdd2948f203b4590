"""Kill a training run with SIGKILL again and again, and check what it leaves each time.

    python benchmarks/kill_training.py --kills 50 [--small-disk DIR]

Every other kill waits for a snapshot to be half written. After each, all files under their final
names must load and `--resume` must go on. At the end, the weights must equal those of a run that
was left alone. DIR is an empty folder on a small file system, such as a 16 MB tmpfs, to be filled.
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np

import darkroast

NET = """
layer { name: "data" type: "HDF5Data" top: ["x", "y"]
        hdf5_data_param { source: "list.txt" batch_size: 4 shuffle: true } }
layer { name: "a" type: "InnerProduct" bottom: "x" top: "a"
        inner_product_param { num_output: 512 weight_filler { type: "xavier" } } }
layer { name: "drop" type: "Dropout" bottom: "a" top: "a" }
layer { name: "b" type: "InnerProduct" bottom: "a" top: "b"
        inner_product_param { num_output: 1 weight_filler { type: "xavier" } } }
layer { name: "loss" type: "EuclideanLoss" bottom: ["b", "y"] top: "loss" }
"""
SOLVER = (
    'net: "net.prototxt" base_lr: 0.001 momentum: 0.9 lr_policy: "fixed" snapshot: 5 random_seed: '
    "1 max_iter: 1000000"
)


def write_project(folder):
    with h5py.File(folder / "data.h5", "w") as file:
        file["x"], file["y"] = np.random.default_rng(0).normal(size=(30, 128)), np.zeros((30, 1))
    (folder / "list.txt").write_text("data.h5\n")
    (folder / "net.prototxt").write_text(NET)
    (folder / "solver.prototxt").write_text(SOLVER)
    return folder / "solver.prototxt"


def start(solver, out):
    command = [
        sys.executable,
        "-m",
        "darkroast",
        "train",
        solver,
        "--out",
        out,
        "--resume",
        "--threads",
        "1",
    ]
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True)


def wait_for(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        if process.poll() is not None or time.monotonic() > deadline:
            process.kill()
            raise SystemExit(f"training did not go on: {process.stderr.read()}")
        time.sleep(0.0005)


def check_files(solver_path, out, checked):
    """Load what has appeared since the last check, and return a solver at the latest snapshot."""
    solver = darkroast.Solver(solver_path, out=out, threads=1)
    for path in sorted(set(out.glob("solver_iter_*")) - checked):
        if path.suffix == ".caffemodel":
            darkroast.load(solver_path.with_name("net.prototxt"), path)
        elif path.suffix == ".solverstate":
            solver.restore(path)
        else:
            dict(np.load(path))
        checked.add(path)
    solver.restore()
    return solver


def kill_repeatedly(solver_path, out, kills):
    checked, iteration, torn = set(), 0, 0
    for kill in range(kills):
        process = start(solver_path, out)
        wait_for((out / f"solver_iter_{iteration + 5}.solverstate").exists, process)
        time.sleep(random.uniform(0, 0.1))
        if kill % 2 == 0:
            wait_for(lambda: any(out.glob(".*.part")), process)
        process.kill()
        process.communicate()
        torn += any(out.glob(".*.part"))
        resumed = check_files(solver_path, out, checked)
        iteration = resumed.iteration
    print(
        f"{kills} kills, {torn} of them in the middle of a file; the run reached iteration "
        f"{iteration}"
    )
    return resumed


def fill_the_disk(solver_path, out):
    (ballast := out / "ballast").write_bytes(bytes(2**22))
    process = start(solver_path, out)
    message = process.communicate()[1]
    if process.returncode != 2 or "No space left" not in message:
        raise SystemExit(f"a full disk gave status {process.returncode}: {message}")
    ballast.unlink()
    solver = check_files(solver_path, out, set())
    print(f"the disk was full after iteration {solver.iteration}")
    solver.step(5)
    return solver


def compare_with_undisturbed(solver_path, solver):
    alone = darkroast.Solver(solver_path, threads=1)
    alone.step(solver.iteration)
    for name, arrays in alone.network.params.items():
        if not all(map(np.array_equal, arrays, solver.network.params[name])):
            raise SystemExit(f"layer {name} differs from an undisturbed run")
    print("its weights equal those of an undisturbed run")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--small-disk", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = write_project(Path(scratch))
        compare_with_undisturbed(path, kill_repeatedly(path, Path(scratch, "run"), arguments.kills))
        if arguments.small_disk:
            compare_with_undisturbed(path, fill_the_disk(path, arguments.small_disk))
