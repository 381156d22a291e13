"""Judging a trained network on each split, at its own radius and at the sweep's common ones."""

from dataclasses import dataclass, replace

from ibpbench.backends.networks import Net
from ibpbench.suite.evaluation import error_rate, inputs_of, labels_for, mean_loss
from ibpbench.suite.runs.record import RunRecord, Score
from ibpbench.suite.sweep.data import SweepData
from ibpbench.suite.sweep.spec import RunSpec
from ibpbench.suite.sweep.station import Station


@dataclass(frozen=True)
class Scoring:
    """What a sweep asks of each trained network. It is no part of a run's identity."""

    radii: tuple[float, ...]
    attack: bool

    def is_met_by(self, record: RunRecord, data: SweepData) -> bool:
        """Whether `record` has every score that is asked for."""
        unscored = any(self._unscored(record, split) for split in data.splits)
        return not unscored and not any(self._unattacked(record, s, data) for s in record.scores)

    def complete(self, record: RunRecord, net: Net, spec: RunSpec, station: Station) -> RunRecord:
        """`record` with the scores of `net` that it lacks. Those that it has stay as they are."""
        scores = list(record.scores)
        for split in station.data.splits:
            if radii := self._unscored(record, split):
                scores += _bound(net, split, radii, spec, station)
        for index, score in enumerate(scores):
            if self._unattacked(record, score, station.data):
                scores[index] = _attack(net, score, spec, station)
        order = list(station.data.splits)
        scores.sort(key=lambda score: (order.index(score.split), score.eps))
        asked = {
            "eval_eps": sorted({*record.settings["eval_eps"], *self.radii}),
            "attack": record.settings["attack"] or self.attack,
        }
        return replace(record, settings=record.settings | asked, scores=scores)

    def view(self, record: RunRecord) -> RunRecord:
        """`record` without the scores that only other sweeps asked for."""
        scores = [
            score if self.attack else replace(score, attack_error=None)
            for score in record.scores
            if score.eps in self._radii_of(record)
        ]
        asked = {"eval_eps": list(self.radii), "attack": self.attack}
        return replace(record, settings=record.settings | asked, scores=scores)

    def _radii_of(self, record: RunRecord) -> set[float]:
        return {record.settings["eps"], *self.radii}

    def _unscored(self, record: RunRecord, split: str) -> list[float]:
        return sorted(self._radii_of(record) - {s.eps for s in record.scores if s.split == split})

    def _unattacked(self, record: RunRecord, score: Score, data: SweepData) -> bool:
        wanted = score.split == data.attacked_split and score.eps in self._radii_of(record)
        return self.attack and wanted and score.attack_error is None and record.status != "diverged"


def _bound(
    net: Net, split: str, radii: list[float], spec: RunSpec, station: Station
) -> list[Score]:
    data, with_zero = station.data.splits[split], sorted({0.0, *radii})
    margins = station.backend(spec).rival_margins(
        net, inputs_of(data), labels_for(net, data), radii=with_zero, clip=spec.clip
    )
    return [
        Score(split, eps, error_rate(margins[0]), error_rate(robust), mean_loss(robust))
        for eps, robust in zip(with_zero, margins, strict=True)
        if eps in radii
    ]


def _attack(net: Net, score: Score, spec: RunSpec, station: Station) -> Score:
    if score.eps == 0:  # the box is one point
        return replace(score, attack_error=score.clean_error)
    from ibpbench.suite.certification.attack import attack_error

    data, backend = station.data.splits[score.split], station.backend(spec)
    error = attack_error(net, data, eps=score.eps, clip=spec.clip, backend=backend, seed=spec.seed)
    return replace(score, attack_error=error)
