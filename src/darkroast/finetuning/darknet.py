"""Fine-tuning a Darknet model: the recipe as a cfg's keys."""

import re
from collections.abc import Iterator
from dataclasses import replace

from darkroast import files
from darkroast.darknet.definition import INPUT, DarknetDefinition
from darkroast.darknet.text import Section
from darkroast.data.dataset import Dataset
from darkroast.engines import EngineOptions
from darkroast.errors import Error
from darkroast.finetuning.budget import Budget
from darkroast.finetuning.darknet_weights import class_layers, move_weights
from darkroast.finetuning.folder import RunFiles
from darkroast.finetuning.recipe import WARMUP, Task, finds_objects
from darkroast.graph.core import Graph
from darkroast.graph.heads import YoloHead
from darkroast.graph.weights import Weights
from darkroast.images.fitting import Size
from darkroast.network import pictures
from darkroast.network.session import Session
from darkroast.projects.anchors import anchor_changes
from darkroast.projects.derive import Change, applied, class_changes, setting, size_changes
from darkroast.solver.schedules import Schedule
from darkroast.training.request import Request

_FEW_ITERATIONS = 150  # below which only the late layers are worth their time
_MOSAIC_EPOCHS = 40  # before which a run has not learnt enough to overfit
_HEAD_RATE = 3  # times the other layers'
_OWN_DATA_RATE = 0.5  # of the rate for new data
_MOST_BALANCE = 3  # times that a rare class's box may count
_NOTE = "# darkroast finetune: "
# The stock recipe's keys, which would have no effect beside ours, or an unwanted one.
_STOCK_NET_KEYS = (
    *("steps", "scales", "step", "scale", "gamma", "sgdr_cycle", "sgdr_mult", "learning_rate_min"),
    *("angle", "aspect", "mosaic", "mosaic_bound", "mixup", "cutmix", "blur", "gaussian_noise"),
    *("random", "min_crop", "max_crop", "min_ratio", "max_ratio", "label_smooth_eps", "momentum"),
    *("B1", "eps"),
)
_STOCK_LAYER_KEYS = (
    *("stopbackward", "onlyforward", "dont_update", "burnin_update", "train_only_bn"),
    *("learning_rate", "dontload", "dontloadscales", "dropblock", "tree"),
)


class DarknetStock:
    suffixes = ".cfg", ".weights"

    def __init__(
        self, text: str, path: str, weights: files.PathLike, dialect: str, partial: bool, seed: int
    ) -> None:
        self._text = re.sub(f"(?m)^{_NOTE}.*\n", "", text)
        self._definition = DarknetDefinition.choose(text, path, dialect, weights)
        self.session = Session(self._definition, Weights(seed), EngineOptions())
        pictures.picture_input(self.session)
        fresh = self.session.load_weights([weights], allow_fresh=True, allow_extra=partial)
        heads = {layer.name for layer in class_layers(self.session.graph)}
        self.session.warn_of_fresh([name for name in fresh if name not in heads], weights)
        self._fresh, self.has_head = set(fresh), heads.isdisjoint(fresh)

    def _read(self, text: str) -> DarknetDefinition:
        return DarknetDefinition(text, self._definition.path, self._definition.dialect)

    def numbered(self, dataset: Dataset) -> Dataset:
        return dataset

    def prepare(self, task: Task, budget: Budget, folder: RunFiles) -> str:
        if self.has_head and task.dataset.is_detection:
            task = replace(task, is_familiar=finds_objects(self.session, task.dataset))
        stock, (width, height) = self._read(self._text), self._size(task)
        text = applied(
            self._text,
            [
                *class_changes(stock, len(task.dataset.names)),
                *size_changes(stock, (width, height)),
                *_without_stock_recipe(stock),
            ],
        )
        cfg = self._read(text)
        graph = cfg.build(cfg.input_shapes)
        iterations = budget.expected_iterations(task.seconds_per_iteration(graph))
        loaded = [
            k for x in self.session.graph.layers if x.name not in self._fresh for k in x.params
        ]
        rate = task.rate(self.session, loaded, iterations)
        frozen = self._last_frozen(graph, task, iterations)
        changes = [
            *_solver_keys(cfg.net, task, graph, iterations, rate),
            *_augmentation_keys(cfg, task, iterations),
            *_layer_keys(cfg, graph, task, frozen),
        ]
        # A model that knows the classes has learnt which of its own anchors each one takes.
        fits_anchors = task.dataset.is_detection and task.known_share <= 0.5
        if fits_anchors:
            changes += anchor_changes(cfg, task.dataset.splits["train"], task.seed)
        summary = ", ".join(
            [
                f"{width}x{height}",
                *["fitted anchors"] * any(change.key == "anchors" for change in changes),
                f"batch {task.batch}",
                f"Adam from {rate:g} down to 0",
                *[f"layers 0 to {frozen} frozen"] * (frozen is not None),
                *["no mirroring"] * (not task.flips),
                f"seed {task.seed}",
            ]
        )
        text = f"{_NOTE}{summary}; {budget}\n{applied(text, changes)}"
        start = Session(self._read(text), Weights(task.seed), EngineOptions())
        move_weights(self.session, self._fresh, start, task)
        files.write_text(folder.definition, text)
        start.definition.write_weights(folder.start, start.graph, start.weights)
        return summary

    def _size(self, task: Task) -> Size:
        graph = self.session.graph
        _, _, height, width = graph.shape(INPUT)
        is_fixed = any(layer.type in ("connected", "local", "crop") for layer in graph.layers)
        if is_fixed and task.choices.size not in (None, (width, height)):
            raise Error(
                f"has layers whose weights fit only {width}x{height}",
                where=self._definition.path,
                hint="leave --size out",
            )
        if task.choices.size or is_fixed or not task.dataset.is_detection:
            return task.choices.size or (width, height)
        strides = [round(width / graph.shape(head.source)[3]) for head in pictures.box_heads(graph)]
        size = task.detector_size((width, height), min(strides), max(*strides, 32))
        try:
            self.session.graph_for({INPUT: (*graph.shape(INPUT)[:2], *size[::-1])})
        except Error:
            return width, height
        return size

    def _last_frozen(self, graph: Graph, task: Task, iterations: int) -> int | None:
        """The first layers see edges, which need no retraining, and cost the most time."""
        is_short = iterations < _FEW_ITERATIONS and task.device.type == "cpu"
        least_width = graph.shape(INPUT)[3] / (8 if is_short else 4) / 1.2
        last = None
        for index, layer in enumerate(graph.layers[: len(graph.layers) // 2]):
            if layer.name in self._fresh or graph.shape(layer.outputs[0].value)[-1] < least_width:
                return last
            last = index
        return None  # the net stays this fine for long, so these are not just its first layers

    def request(self, folder: RunFiles) -> Request:
        return Request(folder.definition, weights=[folder.start], dialect=self._definition.dialect)

    def finish(self, trained: Session, schedule: Schedule, folder: RunFiles) -> None:
        text = files.read_text(folder.definition)
        changes = setting(
            self._read(text).net,
            learning_rate=f"{schedule.base:g}",
            burn_in=schedule.warmup,
            max_batches=schedule.horizon,
        )
        trained.definition.write_weights(folder.weights, trained.graph, trained.weights)
        files.write_text(folder.definition, applied(text, changes))


def recipe_for_own_data(text: str, model: Session, task: Task, budget: Budget) -> str:
    """The cfg for training on, when a model knows the data. Its heads' losses stay as they are."""
    path, dialect, graph = model.definition.path, model.definition.dialect or "auto", model.graph
    text = applied(text, _without_stock_recipe(DarknetDefinition(text, path, dialect)))
    cfg = DarknetDefinition(text, path, dialect)
    iterations = budget.expected_iterations(task.seconds_per_iteration(graph))
    rate = task.choices.rate or _OWN_DATA_RATE * task.rate(model, list(graph.params), iterations)
    heads = (cfg.sections[int(head.layer)] for head in pictures.box_heads(graph))
    changes = [
        *_solver_keys(cfg.net, task, graph, iterations, rate),
        *_augmentation_keys(cfg, task, iterations),
        *(change for head in heads for change in setting(head, jitter=0.15, random=0, resize=None)),
    ]
    return applied(text, changes)


def _without_stock_recipe(cfg: DarknetDefinition) -> list[Change]:
    return [
        *setting(cfg.net, policy="poly", **dict.fromkeys(_STOCK_NET_KEYS)),
        *(Change(section, key, None) for section in cfg.sections for key in _STOCK_LAYER_KEYS),
    ]


def _solver_keys(
    net: Section, task: Task, graph: Graph, iterations: int, rate: float
) -> list[Change]:
    return setting(
        net,
        batch=task.batch,
        subdivisions=task.passes(graph),
        adam=1,
        B2=0.99,  # forgets the first, large gradients within a short run
        decay=0,  # under Adam it would drive every weight with a small gradient to zero
        learning_rate=f"{rate:g}",
        burn_in=WARMUP,
        power=1,
        max_batches=iterations,
        ema_alpha=f"{1 - 1 / min(max(iterations / 15, 2), 1000):.4g}",
    )


def _augmentation_keys(cfg: DarknetDefinition, task: Task, iterations: int) -> Iterator[Change]:
    # A wide range of hues would blur the classes that differ in colour.
    yield from setting(cfg.net, hue=0.02, saturation=1.4, exposure=1.4, flip=int(task.flips))
    if not task.dataset.is_detection:
        side = max(cfg.input_shapes[INPUT][2:])
        yield from setting(cfg.net, min_crop=side, max_crop=side * 5 // 4, label_smooth_eps=0.1)
        return
    epochs = iterations * task.batch / len(task.dataset.splits["train"])
    # Darknet's mosaic crops its pictures, which would leave only scraps of a large object.
    is_unfit = task.has_large_objects or cfg.pjreddie or cfg.augmentation.letterbox
    if epochs >= _MOSAIC_EPOCHS and not is_unfit:
        yield from setting(cfg.net, mosaic=1, mosaic_bound=1)


def _layer_keys(
    cfg: DarknetDefinition, graph: Graph, task: Task, frozen: int | None
) -> Iterator[Change]:
    if frozen is not None:
        yield from setting(cfg.sections[frozen], stopbackward=1)
    for layer in class_layers(graph):
        yield from setting(cfg.sections[int(layer.name)], learning_rate=_HEAD_RATE)
    for layer in graph.layers:
        if layer.type == "dropout" and task.dataset.is_detection:
            yield from setting(cfg.sections[int(layer.name)], probability=0)
    counts = ",".join(map(str, task.dataset.class_counts("train").clip(1)))
    for head in pictures.box_heads(graph):
        section = cfg.sections[int(head.layer)]
        yield from setting(section, jitter=0.15, random=0, resize=None)
        if isinstance(head, YoloHead) and not (cfg.pjreddie or head.gaussian or head.new_coords):
            yield from setting(
                section,
                scale_x_y=f"{max(head.scale_x_y, 1.2 if task.known_share <= 0.5 else 1):g}",
                iou_loss="mse",
                iou_normalizer=2,
                iou_thresh=0.5,
                max_delta=_MOST_BALANCE,
                counters_per_class=counts,
            )
