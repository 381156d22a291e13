"""The largest jobs that two cores and a workstation's memory should manage."""

import tempfile
from typing import ClassVar

from .common import CPU_PLACES, PLACES, Once, backend_at, require_full_size


class FullGram(Once):
    """The Gram matrix of all 11,379 examples at width 8,192. The targets are 30 s and 2 GB."""

    params: ClassVar = [PLACES]
    param_names: ClassVar = ["backend"]

    def setup(self, place: str) -> None:
        require_full_size()
        import ibpbench as ib

        self.backend, self.data = backend_at(place), ib.load_dataset("mnist-2v5")
        self.net = ib.TwoLayerNet.random(8192, self.data.x.shape[1])

    def time_gram(self, place: str) -> None:
        self.backend.gram(self.net, self.data.x, self.data.y, eps=0.01)

    def peakmem_gram(self, place: str) -> None:
        self.time_gram(place)


class WideSweep(Once):
    """One epoch on 2,048 examples at width 1,280,000. The target is twice the weights plus 1 GB."""

    params: ClassVar = [CPU_PLACES]
    param_names: ClassVar = ["backend"]

    def setup(self, place: str) -> None:
        require_full_size()

    def peakmem_sweep(self, place: str) -> None:
        from ibpbench.suite.cli.main import main

        backend = place.removesuffix(":cpu")
        flags = f"--width 1280000 --limit 2048 --epochs 1 --eps 0.01 --backend {backend}"
        with tempfile.TemporaryDirectory() as folder:
            if main(["sweep", *flags.split(), "--out", folder]):
                raise RuntimeError("the sweep failed")
