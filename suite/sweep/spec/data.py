"""The data of a sweep: what is trained on, and what is held out."""

import hashlib
import json
from dataclasses import dataclass, replace
from typing import Self

from ibpbench.checks import whole_number
from ibpbench.datasets.dataset import Dataset
from ibpbench.datasets.sampling import first_part
from ibpbench.errors import InputError
from ibpbench.suite.runs.record import DataSummary


@dataclass(frozen=True)
class SweepData:
    """The splits that are scored, by name: "train", then "validation" or "test" if there is one.

    A sample of the last of those may follow, under a name such as "test500".
    """

    splits: dict[str, Dataset]
    summary: DataSummary
    stratified_sample: str | None = None  # its name, if it is not simply the first examples

    @property
    def train(self) -> Dataset:
        """The split that is trained on."""
        return self.splits["train"]

    @property
    def held_out(self) -> Dataset | None:
        """The validation or the test split, if there is one."""
        return self.splits.get("validation", self.splits.get("test"))

    @property
    def judged_split(self) -> str:
        """The split that `--bound` certifies: the sample, or else the last whole split."""
        return list(self.splits)[-1]

    @property
    def attacked_splits(self) -> list[str]:
        """The held-out split, or the training split if there is no other, and its sample."""
        return [name for name in self.splits if name != "train" or self.held_out is None]

    def with_sample(self, size: int) -> Self:
        """The same data, with `head(size)` of its last split as one more split."""
        name = self.judged_split
        if not 0 < size < len(self.splits[name]):
            return self
        first, sample = first_part(self.splits[name].labels, size), f"{name}{size}"
        splits = self.splits | {sample: self.splits[name].take(first)}
        stratified = None if first[:size].all() else sample
        return replace(self, splits=splits, stratified_sample=stratified)


def split_for_sweep(
    train: Dataset, test: Dataset | None, validation: int = 0, *, asked_by: str = "validation"
) -> SweepData:
    """Hold out the last `validation` examples of `train`, and score them in place of `test`.

    Of data sorted by class, they are the last of each class. The test set is not scored at all,
    so it cannot influence which settings are chosen. A refusal names the setting `asked_by`.
    """
    validation = whole_number(asked_by, validation, minimum=0)
    if validation >= len(train):
        raise InputError(
            f"{asked_by} = {validation:,} leaves none of the {len(train):,} examples to train on"
        )
    description = train.description
    splits = {"train": train} if test is None else {"train": train, "test": test}
    if validation:
        trained = first_part(train.labels, len(train) - validation)
        which = ", taken from each class in proportion," if trained[-validation:].any() else ""
        description += f" The last {validation:,}{which} are held out for validation."
        splits = {"train": train.take(trained), "validation": train.take(~trained)}
    contents = [train.classes, {name: split.digest for name, split in splits.items()}]
    summary = DataSummary(
        name=train.name,
        description=description,
        digest=hashlib.sha256(json.dumps(contents).encode()).hexdigest(),
        classes=list(train.classes),
        train_size=len(splits["train"]),
        test_size=len(splits.get("test", ())),
        validation_size=validation,
    )
    return SweepData(splits, summary)
