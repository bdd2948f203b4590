"""The report's curves, as SVG. Both axes run from 0 to 1."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from darkroast.detection.scoring import Ranking, merged
from darkroast.evaluation.charts import COLOURS, commonest
from darkroast.evaluation.detectors import DetectorExplanation
from darkroast.evaluation.explanation import Explanation
from darkroast.evaluation.report.markup import section, text
from darkroast.graph.core import Array

_LEFT, _TOP, _WIDTH, _HEIGHT = 30, 10, 400, 220
_STEPS = np.linspace(0, 1, 201)
_MOST_NAMED = 6


@dataclass(frozen=True)
class _Line:
    name: str
    values: Array  # at `_STEPS`; NaN where there is none
    colour: str = ""  # the main line has the text's


def precision_recall(result: DetectorExplanation) -> str:
    def values(ranking: Ranking) -> Array:
        precision = ranking.precision_at(_STEPS - 1e-12)
        precision[np.flatnonzero(precision == 0)[1:]] = np.nan
        return precision

    rankings, overlap = result.score.rankings, result.score.matching.overlap
    classes, overall = commonest(rankings), merged(rankings)
    lines = [
        _Line(text(result.names[index]), values(rankings[index]), colour)
        for index, colour in zip(classes[:_MOST_NAMED] * (len(classes) > 1), COLOURS)
    ]
    lines.insert(0, _Line("all classes together", values(overall)))
    counts = overall.above(result.threshold).counts
    point = counts.recall, counts.precision, f"threshold {result.threshold:g}"
    which = f", with the {_MOST_NAMED} commonest classes" * (len(classes) > _MOST_NAMED)
    return section(
        "curves",
        "Precision against recall",
        f"At an IoU of {overlap:g}{which}.",
        _plot(lines, "recall", [point] if counts.tp else []),
    )


def by_threshold(result: Explanation) -> str:
    if len(scores := result.overall.scores) and not 0 <= scores[-1] <= scores[0] <= 1:
        return ""  # a classifier without a softmax
    passed = np.searchsorted(-scores, -_STEPS.astype(np.float32))
    tp, truths = np.append(0, np.cumsum(result.overall.is_tp))[passed], result.overall.truths
    lines = [
        _Line("F1", 2 * tp / np.maximum(passed + truths, 1)),
        _Line("precision", np.where(passed, tp / np.maximum(passed, 1), np.nan), COLOURS[0]),
        _Line("recall", tp / max(truths, 1), COLOURS[1]),
    ]
    best = result.best_threshold, result.best_counts.f1, f"best at {result.best_threshold:g}"
    return section(
        "thresholds",
        "Choosing a threshold",
        "A higher threshold trades recall for precision. F1 weighs them equally.",
        _plot(lines, "threshold", [best] if result.best_counts.tp else []),
    )


def _place(x: float, y: float) -> tuple[float, float]:
    return round(_LEFT + x * _WIDTH, 1), round(_TOP + (1 - y) * _HEIGHT, 1)


def _plot(lines: Sequence[_Line], axis: str, points: Sequence[tuple[float, float, str]]) -> str:
    parts, (right, bottom) = [], _place(1, 0)
    for tick in (0, 0.2, 0.4, 0.6, 0.8, 1):
        x, y = _place(tick, tick)
        parts.append(
            f'<line x1="{_LEFT}" x2="{right}" y1="{y}" y2="{y}"/>'
            f'<text x="{_LEFT - 6}" y="{y + 4}" text-anchor="end">{tick}</text>'
            f'<text x="{x}" y="{bottom + 16}">{tick}</text>'
        )
    parts.append(f'<text x="{_LEFT + _WIDTH / 2}" y="{bottom + 32}">{axis}</text>')
    legend = []
    for line in lines[::-1]:
        known = ~np.isnan(line.values)
        path = " ".join(
            "{},{}".format(*_place(*xy)) for xy in zip(_STEPS[known], line.values[known])
        )
        look = f'style="color:{line.colour}"' if line.colour else 'class="main"'
        parts.append(f'<polyline {look} points="{path}"/>')
        legend.append(f"<span><i {look}></i>{line.name}</span>")
    for across, up, name in points:
        x, y = _place(across, up)
        parts.append(f'<circle cx="{x}" cy="{y}" r="5.5"/>')
        legend.insert(0, f"<span>● {name}</span>")
    return (
        f'<svg viewBox="0 0 {right + 8} {bottom + 40}" text-anchor="middle" role="img" '
        f'aria-label="Curves against {axis}">{"".join(parts)}</svg>'
        f'<div class="legend">{"".join(legend[::-1])}</div>'
    )
