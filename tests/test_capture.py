"""Capture and replay, and the imitation that checks them without a GPU."""

import contextlib

import pytest
import torch
from capture_checks import Forbidden, imitated_graphs
from support import DEVICES

import darkroast
from darkroast.engines.pytorch import capture
from darkroast.engines.pytorch.capture import Captured

CPU = torch.device("cpu")


@pytest.mark.parametrize("device", DEVICES)
def test_a_replay_follows_its_inputs_state_and_generator(device):
    def run(enabled):
        total, generator = torch.zeros(3, device=device), torch.Generator(device)

        def function(given):
            drawn = torch.rand(3, generator=generator, device=device)
            return {"y": total.add_(given["x"] * given["rate"] + drawn) * 2}

        call = Captured(
            function, total.device, generators=[generator], state=[total], enabled=enabled
        )
        results = []
        for index in range(5):
            generator.manual_seed(index)
            results.append(call({"x": torch.arange(3.0) + index, "rate": index / 4})["y"].tolist())
        assert call.is_replayed == enabled
        return results

    with imitated_graphs() if device == "cpu" else contextlib.nullcontext():
        assert run(True) == run(False)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * x[0].item(),
        lambda x: x * x.tolist()[0],
        lambda x: x if x.any() else -x,
        lambda x: x + torch.tensor([1.0, 2.0]),
        lambda x: x + x.new_tensor(1),
        lambda x: x.__setitem__(x.long(), 0) or x,
        lambda x: x[[0, 1]],
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
    ],
)
def test_the_imitation_refuses_what_cuda_does(function):
    with imitated_graphs():
        call = Captured(lambda given: {"y": function(given["x"])}, CPU)
        call({"x": torch.ones(2)})
        with pytest.raises(Forbidden):
            call({"x": torch.ones(2)})


def test_a_replay_that_differs_is_dropped_with_a_warning():
    held, counted = {"total": torch.zeros(1)}, torch.zeros(1)

    def rebinds(given):
        held["total"] = held["total"] + given["x"]
        counted.add_(1)
        return {"y": held["total"]}

    with imitated_graphs():
        capture.warn = darkroast.errors.warn
        call = Captured(rebinds, CPU, state=[counted])
        call({"x": 1.0})
        with pytest.warns(darkroast.Notice, match="without a CUDA graph"):
            call({"x": 1.0})
    assert not call.is_replayed and counted.item() == 2
