import os

# Before any library starts its threads: tests are small, and run in several processes at once.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest

import ibpbench as ib


@pytest.fixture(params=["numpy", "torch", "jax"])
def backend(request):
    """Each backend, in float64."""
    return ib.get_backend(request.param, dtype="float64")


@pytest.fixture(params=["torch", "jax"])
def framework(request):
    """Each backend that has automatic differentiation, in float64."""
    return ib.get_backend(request.param, dtype="float64")


@pytest.fixture(params=["torch", "jax"])
def rehearsed(request):
    """Each framework in float64, taking its GPU's path on the CPU. See `tests.rehearsal`."""
    from tests.rehearsal import rehearsal  # imports both frameworks

    with rehearsal():
        yield ib.get_backend(request.param, "cuda", "float64")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and ib.get_backend("torch", "auto").device == "cpu":
        pytest.skip("needs a GPU")
