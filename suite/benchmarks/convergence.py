"""How standard (ε = 0) and IBP training converge on MNIST 2 v 5, across widths."""

import math
from dataclasses import replace
from typing import Any, ClassVar

from .common import PLACES, Trainings, backend_at, final, tracked, widths

EPOCHS, LEARNING_RATE = 8, 40
TARGET_ERROR = 0.03
_BRIEF = 0.25  # seconds


class Convergence(Trainings):
    """The end of each run, and its first epoch with a certified error of at most 3%."""

    params: ClassVar = [PLACES, widths(128, 1024), [0.0, 0.001, 0.01]]
    param_names: ClassVar = ["backend", "width", "eps"]

    def train(self, place: str, *setting: Any) -> dict[str, float]:
        backend = backend_at(place)
        import ibpbench as ib

        (width, eps), data = setting, ib.load_dataset("mnist-2v5")
        net = ib.TwoLayerNet.random(width, data.x.shape[1])
        recipe = ib.Recipe(eps=eps, epochs=EPOCHS, lr=LEARNING_RATE)
        run = ib.train(net, data, recipe, backend=backend)
        is_reached = run.history["certified_error"] <= TARGET_ERROR
        figures = {name: final(run, name) for name in ("certified_error", "loss")}
        for name in "epoch", "seconds":
            figures[name] = float(min(run.history[name][is_reached], default=math.inf))
        if 0 < figures["seconds"] < _BRIEF:  # one sample of it would raise false alarms
            again = replace(recipe, epochs=int(figures["epoch"]))
            repeats = (
                final(ib.train(net, data, again, backend=backend), "seconds") for _ in range(3)
            )
            figures["seconds"] = min(figures["seconds"], *repeats)
        return figures

    @tracked("share of examples")
    def track_certified_error(self, *_: object) -> float:
        return self.figures["certified_error"]

    @tracked("mean loss")
    def track_loss(self, *_: object) -> float:
        return self.figures["loss"]

    @tracked("epochs")
    def track_epochs_to_target(self, *_: object) -> float:
        return self.figures["epoch"]

    @tracked("seconds")
    def track_seconds_to_target(self, *_: object) -> float:
        return self.figures["seconds"]
