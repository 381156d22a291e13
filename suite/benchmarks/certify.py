"""Certifying 10,000 images on the small CNN. The target is 30 s on two cores, with the radii."""

from typing import ClassVar

EXAMPLES = 10_000


class CertifySmallCnn:
    """Ten classes and no attack, on the shipped digits so that nothing is downloaded.

    Each image takes the class that the untrained network gives it. A pass costs the same whatever
    the weights, and so every image has a radius to find, as with a trained network.
    """

    version = "1"
    params: ClassVar = [["torch", "jax", "numpy"]]
    param_names: ClassVar = ["backend"]
    timeout = 300
    number = 1
    repeat = 1
    rounds = 1
    warmup_time = 0

    def setup(self, backend: str) -> None:
        from functools import partial

        from ibpbench.backends.registry import get_backend
        from ibpbench.datasets.dataset import Dataset
        from ibpbench.datasets.load import load_dataset
        from ibpbench.suite.architectures import Architecture
        from ibpbench.suite.certification.verdicts import certify

        digits, chosen = load_dataset("mnist-2v5", limit=EXAMPLES), get_backend(backend)
        net = Architecture("cnn", 256).build(digits.shape, 10, seed=0)
        logits, _ = chosen.bounds(net, digits.x, digits.x)
        data = Dataset.from_labels(digits.x, logits.argmax(axis=1), classes=range(10))
        self.certify = partial(certify, net, data, eps=0.1, clip=(0, 1), backend=chosen)

    def time_verdicts(self, backend: str) -> None:
        self.certify(attack=False)

    def time_verdicts_and_radii(self, backend: str) -> None:
        _ = self.certify(attack=False).radii
