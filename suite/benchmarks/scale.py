"""The largest jobs that two cores and a workstation's memory should manage."""

import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from .common import CPU_PLACES, PLACES, Once, Warm, backend_at, require_full_size


def _full_gram(place: str) -> Callable[[], Any]:
    require_full_size()
    import ibpbench as ib

    backend, data = backend_at(place), ib.load_dataset("mnist-2v5")
    net = ib.TwoLayerNet.random(8192, data.x.shape[1])
    return partial(backend.gram, net, data.x, data.y, eps=0.01)


class FullGram(Warm):
    """The Gram matrix of all 11,379 examples at width 8,192."""

    version = "2"
    params: ClassVar = [PLACES]
    param_names: ClassVar = ["backend"]

    def setup(self, place: str) -> None:
        self.gram = _full_gram(place)

    def time_gram(self, place: str) -> None:
        self.gram()

    def peakmem_gram(self, place: str) -> None:
        self.time_gram(place)


class FullSpectrum(Once):
    """The least and greatest eigenvalues of `FullGram`'s matrix. The peak includes making it."""

    params: ClassVar = [CPU_PLACES]
    param_names: ClassVar = ["backend"]

    def setup(self, place: str) -> None:
        self.gram = _full_gram(place)()

    def time_eigenvalues(self, place: str) -> None:
        from ibpbench.suite.diagnostics.spectrum import spectrum_figures

        found = spectrum_figures(self.gram)
        if not found["noise_floor"] < found["lambda_min"] <= self.gram.diagonal().min():
            raise AssertionError(f"found {found}")

    def peakmem_eigenvalues(self, place: str) -> None:
        self.time_eigenvalues(place)


class WideSweep(Once):
    """One epoch on 2,048 examples at width 1,280,000, where the weights take 4 GB."""

    params: ClassVar = [CPU_PLACES]
    param_names: ClassVar = ["backend"]
    timeout = 3600

    def setup(self, place: str) -> None:
        require_full_size()

    def peakmem_sweep(self, place: str) -> None:
        import ibpbench as ib

        backend = place.removesuffix(":cpu")
        with tempfile.TemporaryDirectory() as folder:
            runs = ib.sweep(
                out=folder,
                backend=backend,
                device="cpu",
                width=1_280_000,
                limit=2048,
                epochs=1,
                eps=0.01,
            )
        if (runs["status"] == "failed").any():
            raise RuntimeError(f"the sweep failed: {runs['reason'].tolist()}")
