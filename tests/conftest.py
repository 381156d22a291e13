import gc
import os
from importlib.metadata import version

# Before any library starts its threads: tests are small, and run in several processes at once.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("PJRT_NPROC", "1")  # XLA ignores OMP_NUM_THREADS
# JAX compiles thousands of programs here and runs each only briefly, so XLA does not optimise its
# machine code. Set XLA_FLAGS, even to nothing, to compile as a user's JAX does.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    # Later versions lack this flag, and abort on one that they do not know.
    + " --xla_cpu_use_fusion_emitters=false" * version("jaxlib").startswith("0.10."),
)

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


@pytest.fixture(autouse=True, scope="module")
def _short_garbage_collections():
    """Spare each collection the libraries' millions of objects. A sweep collects after each run."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # importing the libraries makes many objects and little garbage
    try:
        return (yield)
    finally:
        gc.enable()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and ib.get_backend("torch", "auto").device == "cpu":
        pytest.skip("needs a GPU")
