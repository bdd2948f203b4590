"""Charts of training and of precision against recall."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from darkroast import files
from darkroast.detection.scoring import Ranking
from darkroast.errors import require

_MOST_IN_LEGEND = 12


def _axes() -> Any:
    figure = require("matplotlib.figure", extra="train", purpose="drawing a chart").Figure(
        (8, 4.8), 110, layout="constrained"
    )
    axes = figure.subplots()
    axes.grid(alpha=0.25)
    return axes


def _save(axes: Any, lines: Sequence[Any], labels: Sequence[str], path: files.PathLike) -> None:
    legend = axes.figure.legend(
        lines, labels, loc="outside upper center", ncols=min(len(lines), 4) or 1, frameon=False
    )
    for text in legend.get_texts():
        text.set_parse_math(False)  # a name with dollars in it is still a name
    with files.writing(path, durable=False) as file, warnings.catch_warnings(action="ignore"):
        axes.figure.savefig(file, format="png")


def draw_training(
    path: files.PathLike, losses: Mapping[int, float], scores: Mapping[str, Mapping[int, float]]
) -> None:
    """The loss by iteration, and on a second axis the test scores that lie from 0 to 1."""
    axes, x, y = _axes(), np.array(list(losses)), np.array(list(losses.values()))
    window = max(len(y) // 50, 1)
    totals = np.cumsum(np.concatenate([[0], y]))
    axes.plot(x, y, color="C0", alpha=0.25, linewidth=0.7)
    lines, labels = (
        axes.plot(x[window - 1 :], (totals[window:] - totals[:-window]) / window, color="C0"),
        ["loss"],
    )
    axes.set(
        xlabel="iteration", ylabel="loss", yscale="log" if len(y) and y.min() > 0 else "linear"
    )
    shares = {
        name: points
        for name, points in scores.items()
        if "loss" not in name and all(0 <= v <= 1 for v in points.values())
    }
    right = axes.twinx() if shares else axes
    for index, (name, points) in enumerate(list(shares.items())[:_MOST_IN_LEGEND], 1):
        lines += right.plot(
            list(points), list(points.values()), "o-", color=f"C{index}", markersize=4
        )
        labels.append(f"{name} {list(points.values())[-1]:.3f}")
        right.set(ylim=(0, 1), ylabel="test score")
    _save(axes, lines, labels, path)


def draw_precision_recall(
    path: files.PathLike, rankings: Sequence[Ranking], names: Sequence[str], aps: Sequence[float]
) -> None:
    """A curve for each class. The commonest are named, and the others grey."""
    axes, lines, labels = _axes(), [], []
    order = sorted(
        (i for i, r in enumerate(rankings) if r.truths and not math.isnan(aps[i])),
        key=lambda i: -rankings[i].truths,
    )
    for place, index in enumerate(order):
        ranking, is_named = rankings[index], place < _MOST_IN_LEGEND
        style = {"zorder": 3} if is_named else {"color": "0.8", "linewidth": 0.6}
        line = axes.plot(
            ranking.recall,
            np.maximum.accumulate(ranking.precision[::-1])[::-1],
            drawstyle="steps-pre",
            **style,
        )
        if is_named:
            lines += line
            labels.append(f"{names[index]} {aps[index]:.3f}")
    axes.set(xlabel="recall", ylabel="precision", xlim=(0, 1), ylim=(0, 1.02))
    _save(axes, lines, labels, path)
