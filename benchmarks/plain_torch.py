"""A cfg's layers as the plain PyTorch modules that a port would use."""

import re
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import darkroast


def module_for(kind, options, channels):
    size, stride = int(options.get("size", 1)), int(options.get("stride", 1))
    if kind == "convolutional":
        filters, has_norm = int(options["filters"]), options.get("batch_normalize") == "1"
        groups = int(options.get("groups", 1))
        conv = nn.Conv2d(channels, filters, size, stride, size // 2, 1, groups, not has_norm)
        return nn.Sequential(conv, *[nn.BatchNorm2d(filters)] * has_norm)
    return {
        "maxpool": nn.MaxPool2d(size, stride, (size - 1) // 2),
        "avgpool": nn.AdaptiveAvgPool2d(1),
        "upsample": nn.Upsample(scale_factor=stride),
        "dropout": nn.Dropout(float(options.get("probability", 0.5))),
    }.get(kind, nn.Identity())


class Net(nn.Module):
    def __init__(self, path):
        super().__init__()
        self.net, self.blocks = darkroast.load(path), nn.ModuleList()
        sections = re.split(r"(?m)^\[.*", Path(path).read_text())[2:]
        for layer, text in zip(self.net.layers, sections, strict=True):
            options = dict(re.findall(r"(?m)^(\w+) *= *(\S+)", text))
            module = module_for(layer.type, options, self.net.shapes[layer.inputs[0]][1])
            is_leaky = options.get("activation") == "leaky"
            self.blocks.append(nn.Sequential(module, *[nn.LeakyReLU(0.1, inplace=True)] * is_leaky))

    def forward(self, x):
        values = {"input": x}
        for layer, block in zip(self.net.layers, self.blocks):
            y, *others = (values[name] for name in layer.inputs)
            if layer.type == "shortcut":
                (other,) = others
                if other.shape != y.shape:  # Darknet subsamples it, and adds to the first channels
                    other = F.pad(
                        other[..., ::2, ::2], [0, 0, 0, 0, 0, y.shape[1] - other.shape[1]]
                    )
                y = y + other
            elif layer.type == "route":
                y = torch.cat([y, *others], 1) if others else y[:, -layer.shape[1] :]
            values[layer.name] = block(y)
        return [values[name] for name in self.net.outputs]
