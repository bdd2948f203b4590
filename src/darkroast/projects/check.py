"""Reading a project's data and checking it against its network. Nothing is ever changed."""

from collections.abc import Sequence

from darkroast import files
from darkroast.darknet.data_file import DataFile, read_data_file
from darkroast.darknet.definition import DarknetDefinition
from darkroast.data import findings as found
from darkroast.data.dataset import Dataset
from darkroast.data.findings import Findings
from darkroast.data.inspection import drop_unreadable
from darkroast.data.samples import read_classification_set, read_detection_set
from darkroast.engines import EngineOptions
from darkroast.engines.cores import usable_cores
from darkroast.errors import Error
from darkroast.graph.weights import Weights
from darkroast.network import pictures
from darkroast.network.loading import read_definition
from darkroast.network.session import Session

_ANY_CLASS = 2**20


def read_dataset(
    data: DataFile, session: Session | None, splits: Sequence[str], *, open_pictures: bool
) -> Dataset:
    """Read the lists that `splits` name. Without a network, the data file alone says what
    they hold.
    """
    findings = Findings()
    is_detection = pictures.is_detector(session) if session else not data.labels_path
    classes = pictures.class_count(session) if session else data.classes or 0
    names = (session and session.pictures.names) or data.names(classes)
    if data.classes and data.classes != classes:
        findings.add(
            found.MISMATCH, data.path, f"classes={data.classes}, but the network has {classes}"
        )
    if names is not None and len(names) < classes:
        findings.add(
            found.MISMATCH,
            data.names_path or data.labels_path or data.path,
            f"{len(names)} names for {classes} classes",
        )
    paths = [data.needed(split) for split in splits]
    if is_detection:
        sets = [
            read_detection_set(path, classes or len(names or ()) or _ANY_CLASS, names, findings)
            for path in paths
        ]
    else:
        has_own = data.labels_path or data.names_path
        labels = (names if names and not has_own else data.labels())[: classes or None]
        sets, names = (
            [read_classification_set(path, labels, findings) for path in paths],
            names or labels,
        )
    if open_pictures:
        sets = drop_unreadable(sets, findings, min(usable_cores(), 8))
    if not classes:
        highest = max(
            (int(s.boxes[:, 4].max(initial=s.label)) for samples in sets for s in samples),
            default=-1,
        )
        classes = max(len(names or ()), highest + 1)
    numbered = [*(names or ()), *map(str, range(len(names or ()), classes))][:classes]
    return Dataset(dict(zip(splits, sets)), numbered, is_detection, findings)


def splits_of(data: DataFile) -> list[str]:
    """Training data, and validation data where it is something else."""
    if data.train is None and data.valid:
        return ["valid"]
    return ["train", "valid"] if data.valid and data.valid != data.path else ["train"]


def check_project(data_path: str, cfg: str | None, weights: str | None) -> Dataset:
    """Everything that is wrong. A cfg or weights that do not load are one finding among the
    rest.
    """
    data, session, refusal = read_data_file(data_path), None, None
    if cfg:
        text = read_definition(cfg)
        try:
            session = Session(
                DarknetDefinition.choose(text, cfg, "auto", weights), Weights(), EngineOptions()
            )
            session.load_weights([weights] if weights else [], allow_fresh=True)
        except Error as error:
            refusal = error
    dataset = read_dataset(data, session, splits_of(data), open_pictures=True)
    if refusal:
        dataset.findings.add(
            found.MISMATCH, refusal.where, "; ".join(filter(None, [refusal.message, refusal.hint]))
        )
    elif weights and session and isinstance(session.definition, DarknetDefinition):
        _check_seen(session.definition, weights, dataset.findings)
    return dataset


def _check_seen(definition: DarknetDefinition, weights: files.PathLike, findings: Findings) -> None:
    header = definition.header
    iteration = header.seen // (definition.rows_per_pass * definition.settings.iter_size)
    if iteration >= definition.settings.max_iter:
        detail = (
            f"has seen {header.seen} pictures, which is iteration {iteration} of "
            f"{definition.settings.max_iter}"
        )
        findings.add(found.ALREADY_TRAINED, weights, detail)


def read_validation(path: files.PathLike, session: Session) -> Dataset:
    """The pictures to score on. A score on part of them would mislead, so none may be missing."""
    dataset = read_dataset(read_data_file(path), session, ["valid"], open_pictures=False)
    if found.MISSING_PICTURE in dataset.findings:
        raise Error(dataset.findings.describe(found.MISSING_PICTURE), hint="correct the list")
    dataset.findings.report()
    return dataset
