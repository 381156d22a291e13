"""How standard (ε = 0) and IBP training converge on MNIST 2 v 5, across widths."""

import math
from itertools import product
from typing import Any, ClassVar, TypeAlias

from .common import PLACES, backend_at, unit, widths

EPOCHS, LEARNING_RATE = 8, 40
TARGET_ERROR = 0.03

Histories: TypeAlias = dict[tuple[object, ...], dict[str, list[float]]]


class Convergence:
    """Every figure comes from one run of each setting. An error that is not reached gives NaN."""

    version = "1"
    params: ClassVar[list[list[Any]]] = [PLACES, widths(128, 1024), [0.0, 0.001, 0.01]]
    param_names: ClassVar = ["backend", "width", "eps"]
    timeout = 3600

    def setup_cache(self) -> Histories:
        import ibpbench as ib

        data, histories = ib.load_dataset("mnist-2v5"), {}
        for setting in product(*self.params):
            place, width, eps = setting
            try:
                backend = backend_at(place)
            except NotImplementedError:
                continue
            net = ib.TwoLayerNet.random(width, data.x.shape[1])
            recipe = ib.Recipe(eps=eps, epochs=EPOCHS, lr=LEARNING_RATE)
            history = ib.train(net, data, recipe, backend=backend).history
            histories[setting] = {name: column.tolist() for name, column in history.items()}
        return histories

    def setup(self, histories: Histories, *setting: object) -> None:
        if setting not in histories:
            raise NotImplementedError("there is no GPU")
        self.history = histories[setting]

    @unit("share of examples")
    def track_certified_error(self, *_: object) -> float:
        return self.history["certified_error"][-1]

    @unit("mean loss")
    def track_loss(self, *_: object) -> float:
        return self.history["loss"][-1]

    @unit("epochs")
    def track_epochs_to_target(self, *_: object) -> float:
        return self._at_target("epoch")

    @unit("seconds")
    def track_seconds_to_target(self, *_: object) -> float:
        return self._at_target("seconds")

    def _at_target(self, column: str) -> float:
        rows = zip(self.history[column], self.history["certified_error"], strict=True)
        return next((float(value) for value, error in rows if error <= TARGET_ERROR), math.nan)
