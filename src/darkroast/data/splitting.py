"""Holding pictures out for validation, where the data has no split of its own."""

import os
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np

from darkroast.data.dataset import Dataset
from darkroast.data.samples import Sample
from darkroast.errors import Error

_FEW, _MOST = 20, 1000  # validation pictures
# Roboflow names the augmented copies of one picture NAME_jpg.rf.HASH.jpg.
_AUGMENTED_COPY = re.compile(r"(.+)\.rf\.[0-9a-f]{32}\.\w+")


def with_split(dataset: Dataset, seed: int) -> Dataset:
    """A tenth is held out; a fifth of a small set.

    A class that is in two different pictures gets to both sides, and one that is in a single
    picture stays in training. Copies of a picture stay together.
    """
    if "valid" in dataset.splits:
        return dataset
    samples = dataset.splits["train"]
    groups = _copies(samples)
    if len(groups) < 2:
        raise Error(
            "has too few pictures to hold one out for validation",
            where=samples[0].listed,
            hint="label more pictures",
        )
    groups = [groups[i] for i in np.random.default_rng(seed).permutation(len(groups))]
    share = min(max(len(groups) // 10, min(len(groups) // 5, _FEW), 1), _MOST) / len(groups)
    chosen = _stratified([_classes([samples[i] for i in group]) for group in groups], share)
    held = {index for group in chosen for index in groups[group]}
    train = [sample for index, sample in enumerate(samples) if index not in held]
    valid = [samples[index] for index in sorted(held)]
    summary = f"{dataset.summary}, so {len(valid)} pictures are held out for validation"
    return replace(dataset, splits={"train": train, "valid": valid}, summary=summary)


def _copies(samples: Sequence[Sample]) -> list[list[int]]:
    """The samples' indices, in groups that show one picture."""
    parents = list(range(len(samples)))

    def root(index: int) -> int:
        while parents[index] != index:
            parents[index] = parents[parents[index]]
            index = parents[index]
        return index

    firsts: dict[Hashable, int] = {}
    for index, sample in enumerate(samples):
        folder, name = os.path.split(sample.picture)
        copy = _AUGMENTED_COPY.fullmatch(name)
        for key in filter(None, [sample.fingerprint, (folder, copy[1] if copy else name)]):
            parents[root(index)] = root(firsts.setdefault(key, index))
    groups = defaultdict(list)
    for index in range(len(samples)):
        groups[root(index)].append(index)
    return list(groups.values())


def _classes(samples: Sequence[Sample]) -> set[int]:
    """Background counts as the class -1."""
    return {int(c) for s in samples for c in (s.boxes[:, 4] if len(s.boxes) else [s.label])}


def _stratified(classes: Sequence[set[int]], share: float) -> set[int]:
    """The groups to hold out. The rarest class chooses first, since it has the least choice."""
    holders = defaultdict(list)
    for group, own in enumerate(classes):
        for label in own:
            holders[label].append(group)
    left = {label: len(groups) for label, groups in holders.items()}
    chosen: set[int] = set()
    for label in sorted(holders, key=lambda label: (len(holders[label]), label)):
        total = len(holders[label])
        wanted = max(round(share * total), 1)
        for group in holders[label]:
            taken = total - left[label]
            if taken >= wanted or (taken and len(chosen) >= share * len(classes)):
                break
            if group not in chosen and all(left[other] > 1 for other in classes[group]):
                chosen.add(group)
                for other in classes[group]:
                    left[other] -= 1
    return chosen or {0}
