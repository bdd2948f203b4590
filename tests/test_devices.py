"""The GPU path without a GPU: nothing may leave the device, or ask it for a value."""

import numpy as np
import pytest
import torch
from support import assert_close, cases, noise

import darkroast
from darkroast import ops
from darkroast.engines.pytorch.interpreter import Interpreter
from darkroast.losses.heads import head_gradient, values_needed
from darkroast.network.network import session_of
from darkroast.passes.structure import select

META = torch.device("meta")


def head_results(case, recorded, device):
    session = session_of(darkroast.load("net.cfg", "net.weights", dialect=case.meta["program"]))
    x = recorded["input"]
    graph = session.graph_for({"input": x.shape}, training=True, deltas=True)
    interpreter = Interpreter(
        select(graph, [value for head in graph.heads for value in values_needed(head)]), device
    )
    params = {
        key: torch.tensor(session.weights[key], device=device, requires_grad=not p.is_statistic)
        for key, p in graph.params.items()
    }
    values = interpreter({**params, "input": torch.tensor(x, device=device)})
    truth = torch.tensor(recorded["truth"], device=device)
    for head in graph.heads:
        gradient, cost = head_gradient(
            head, values, truth, input_size=x.shape[:1:-1], seen=torch.tensor(0)
        )
        values[head.source].backward(gradient, retain_graph=True)
        yield gradient, cost


@pytest.mark.parametrize("case", cases("darknet", "train"))
def test_a_training_pass_needs_no_value_from_the_device(case):
    """A meta tensor has no values, so reading one back fails, as does mixing it with the CPU's."""
    results = list(head_results(case, case.open(), META))
    assert results and all(tensor.device == META for result in results for tensor in result)


@pytest.mark.parametrize("case", cases("darknet", "train"))
def test_the_losses_without_their_cpu_shortcut(case, monkeypatch):
    recorded = case.open()
    expected = list(head_results(case, recorded, torch.device("cpu")))
    monkeypatch.setattr("darkroast.losses.matching.is_on_host", lambda tensor: False)
    for got, wanted in zip(
        head_results(case, recorded, torch.device("cpu")), expected, strict=True
    ):
        assert_close(got[0], wanted[0], 1e-6)
        assert_close(got[1], wanted[1], 1e-6)


@pytest.mark.parametrize("case", cases("paddle", "yolo_loss"))
def test_paddles_loss_as_on_a_device(case, monkeypatch):
    recorded = case.open()
    monkeypatch.setattr("darkroast.losses.matching.is_on_host", lambda tensor: False)
    for device in (META, torch.device("cpu")):
        inputs = {
            k: torch.tensor(recorded[k], device=device)
            for k in ("x", "gt_box", "gt_label", "gt_score")
            if k in recorded
        }
        loss = ops.yolo_loss(inputs.pop("x").requires_grad_(), **inputs, **case.meta["args"])
        loss.sum().backward()
        assert loss.device == device
    assert_close(loss.detach(), recorded["loss"], 1e-4)


@pytest.mark.parametrize("power", [None, 0.6])
def test_nms_on_tensors_and_arrays_is_the_greedy_one(power):
    from darkroast.detection.boxes import diou, iou
    from darkroast.detection.nms import greedy_keep

    boxes, scores = np.abs(noise(700, 4)) + np.float32([0, 0, 0.5, 0.5]), noise(700, seed=2)
    groups, kept = np.arange(700) % 2, []
    for index in np.lexsort((-scores, groups)):
        rivals = boxes[[other for other in kept if groups[other] == groups[index]]]
        if not (
            (diou(rivals, boxes[index], power) if power else iou(rivals, boxes[index])) > 0.4
        ).any():
            kept.append(index)
    assert greedy_keep(boxes, scores, groups, 0.4, power).tolist() == kept
    assert greedy_keep(*map(torch.tensor, (boxes, scores, groups)), 0.4, power).tolist() == kept
