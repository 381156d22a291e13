"""Certifying 10,000 images on the small CNN, and bounding a few by CROWN."""

from typing import ClassVar

from .common import PLACES, Once, backend_at

EXAMPLES = 10_000


class CertifySmallCnn(Once):
    """Ten classes and no attack, on the shipped digits so that nothing is downloaded.

    Each image takes the class that the untrained network gives it. A pass costs the same whatever
    the weights, and so every image has a radius to find, as with a trained network.
    """

    params: ClassVar = [PLACES]
    param_names: ClassVar = ["backend"]

    def setup(self, place: str) -> None:
        backend = backend_at(place)
        from functools import partial

        from ibpbench.datasets.dataset import Dataset
        from ibpbench.datasets.load import load_dataset
        from ibpbench.suite.architectures import Architecture
        from ibpbench.suite.certification.verdicts import certify

        digits = load_dataset("mnist-2v5", limit=EXAMPLES)
        net = Architecture("cnn", 256).build(digits.shape, 10, seed=0)
        logits, _ = backend.bounds(net, digits.x, digits.x)
        data = Dataset.from_labels(digits.x, logits.argmax(axis=1), classes=range(10))
        self.certify = partial(certify, net, data, eps=0.1, clip=(0, 1), backend=backend)

    def time_verdicts(self, place: str) -> None:
        self.certify(attack=False)

    def time_verdicts_and_radii(self, place: str) -> None:
        _ = self.certify(attack=False).radii


class Crown:
    """CROWN on four images, for a dense network with three hidden layers and for the small CNN."""

    version = "1"
    timeout = 300
    number = 1
    repeat = 3
    rounds = 1
    params: ClassVar = [PLACES, ["mlp", "cnn"]]
    param_names: ClassVar = ["backend", "model"]

    def setup(self, place: str, model: str) -> None:
        backend = backend_at(place)
        from functools import partial

        from ibpbench.datasets.load import load_dataset
        from ibpbench.suite.architectures import Architecture

        digits = load_dataset("mnist-2v5", limit=4)
        net = Architecture(model, 256, 3 if model == "mlp" else None).build(digits.shape, 10, 0)
        self.margins = partial(backend.margins, net, digits.x, range(4), eps=0.01, bound="crown")
        self.margins()  # which JAX compiles

    def time_margins(self, place: str, model: str) -> None:
        self.margins()
