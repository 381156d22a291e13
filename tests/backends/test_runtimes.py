"""Precision, placement and the caller's settings, as far as they can be tested without a GPU."""

import os
import re
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import ibpbench as ib
from ibpbench.backends.compute.optimizers import Optimizer, State
from ibpbench.backends.execution.interface import Settings, StepKind
from ibpbench.backends.jax.loops import scan_steps
from ibpbench.backends.jax.products import gated_sums_on_tensor_cores
from ibpbench.backends.network.inputs import Inputs
from ibpbench.backends.network.perturbation import Perturbation
from ibpbench.backends.precision import probe_precision
from ibpbench.backends.torch.precision import products_in
from ibpbench.suite.models.architectures import Architecture
from tests.backends.cases import assert_close, retiled, two_layer_case
from tests.backends.random_networks import random_network

NET, X, Y = two_layer_case()
RECIPE = ib.Recipe(eps=0.01, epochs=2, batch_size=8, lr=0.1, ramp=1)


def global_settings():
    return {
        "torch": [
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.get_num_threads(),
            torch.backends.mkldnn.matmul.fp32_precision,
            torch.backends.mkldnn.conv.fp32_precision,
            torch.backends.cuda.matmul.fp32_precision,
            torch.random.get_rng_state().tolist(),
        ],
        "jax": [jax.config.jax_enable_x64, jax.config.jax_default_matmul_precision],
        "numpy": np.geterr(),
        "environment": {k: v for k, v in os.environ.items() if k.startswith(("XLA", "JAX"))},
    }


def test_backends_take_turns_in_one_process_and_leave_the_settings_alone():
    before = global_settings()
    for name, dtype in ("jax", "float64"), ("torch", "float64"), ("jax", "float32"):
        backend = ib.get_backend(name, "auto", dtype)
        assert backend.margins(NET, X, Y, eps=0.1).dtype == dtype
        assert ib.train(NET, ib.Dataset(X, Y), RECIPE, backend=backend).net.w.dtype == dtype
        assert probe_precision(backend) == dtype
        assert global_settings() == before


@pytest.mark.parametrize(
    "setting",
    [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu", torch.bfloat16),
        lambda: torch.device("meta"),
    ],
)
def test_the_callers_torch_modes_do_not_reach_the_results(setting):
    net, backend = NET.as_network(), ib.get_backend("torch")
    expected = backend.loss_and_grad(net, X, Y, eps=0.1)
    with setting():
        np.testing.assert_equal(backend.loss_and_grad(net, X, Y, eps=0.1), expected)


@pytest.fixture
def _unset_precision():
    yield
    torch.backends.fp32_precision = torch.backends.cuda.matmul.fp32_precision = "none"


@pytest.mark.usefixtures("_unset_precision")
@pytest.mark.parametrize("on_cpu", [True, False])
def test_an_inherited_precision_is_still_inherited_afterwards(on_cpu):
    matmul = (torch.backends.mkldnn if on_cpu else torch.backends.cuda).matmul
    matmul.fp32_precision, torch.backends.fp32_precision = "none", "tf32"
    with products_in("ieee", on_cpu=on_cpu):
        assert matmul.fp32_precision == "ieee"
    assert matmul.fp32_precision == "tf32"
    torch.backends.fp32_precision = "ieee"
    assert matmul.fp32_precision == "ieee"


@pytest.mark.usefixtures("_unset_precision")
def test_an_explicit_precision_is_overruled_and_put_back():
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    with products_in("ieee", on_cpu=False):
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"


def test_cudnn_is_deterministic_within_a_gpus_scope_only(monkeypatch):
    cudnn = torch.backends.cudnn
    monkeypatch.setattr(cudnn, "benchmark", True)
    with products_in("ieee", on_cpu=False):
        assert (cudnn.deterministic, cudnn.benchmark) == (True, False)
    assert (cudnn.deterministic, cudnn.benchmark) == (False, True)


def test_threads_that_overlap_each_get_their_precision_and_leave_the_callers():
    before, seen = global_settings(), []
    entered, first_has_left = threading.Event(), threading.Event()

    def second():
        with products_in("tf32", on_cpu=False):
            entered.set()
            first_has_left.wait()
            seen.append(torch.backends.cuda.matmul.fp32_precision)

    thread = threading.Thread(target=second)
    with products_in("ieee", on_cpu=False):
        thread.start()
        entered.wait(0.2)  # its chance to get in, which it must not take
        seen.append(torch.backends.cuda.matmul.fp32_precision)
    first_has_left.set()
    thread.join()
    assert seen == ["ieee", "tf32"]
    assert global_settings() == before


def test_the_jax_kernels_promote_no_rank_and_ignore_the_callers_x64():
    backend = ib.get_backend("jax")
    with jax.numpy_rank_promotion("raise"), jax.enable_x64(True):
        for net, x, y in (NET, X, Y), random_network(0):
            assert backend.gram(net, x, y, eps=0.1).dtype == np.float32
            assert backend.loss_and_grad(net, x, y, eps=0.1)[1][0].dtype == np.float32


def test_the_probe_sees_a_product_that_drops_bits(monkeypatch):
    backend = ib.get_backend("torch")
    monkeypatch.setattr(torch.Tensor, "__matmul__", lambda a, b: a.half().float().mm(b))
    assert probe_precision(backend) == "tf32"


def test_a_framework_is_imported_only_when_it_is_asked_for():
    program = (
        "import sys, ibpbench as ib; assert 'numpy' not in sys.modules; ib.get_backend('numpy');"
        "assert not {'torch', 'jax', 'pandas', 'matplotlib'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0


def test_both_frameworks_keep_to_a_containers_quota_of_cores():
    program = """
import os, torch, ibpbench as ib
from ibpbench.backends.machine import cgroups
cgroups.cores = lambda: 1
ib.get_backend("torch"), ib.get_backend("jax")
print(torch.get_num_threads(), os.environ.get("PJRT_NPROC", len(os.sched_getaffinity(0))))
"""
    unset = {k: v for k, v in os.environ.items() if not k.endswith(("_NUM_THREADS", "NPROC"))}
    assert subprocess.check_output([sys.executable, "-c", program], env=unset).split() == [b"1"] * 2


def step_and_arguments(backend, net, x, y, optimizer):
    x = Inputs(x.reshape(len(x), -1))
    model = backend.loader.for_gradients(net, Perturbation(), x)
    moments = [[0 * array for array in model.params] for _ in range(optimizer.moment_count)]
    state = State(model.params, moments, backend.runtime.put(np.zeros(())), model.statistics, [])
    examples = model.examples(x, (y < 0).astype(int) if net.outputs == 1 else y)
    return (
        model.step(StepKind(optimizer, True, optimizer.name == "adam")),
        state,
        model.fixed,
        examples,
    )


CASES = {"two-layer": ((NET, X, Y), Optimizer()), "deep": (random_network(0), Optimizer("adam"))}


@pytest.mark.parametrize("case", CASES)
def test_a_torch_step_stays_on_its_device_and_never_reads_from_it(case, monkeypatch):
    # A tensor without data cannot be read, and fake ones of two devices refuse to mix.
    backend, (problem, optimizer) = ib.get_backend("torch", dtype="float64"), CASES[case]
    with FakeTensorMode():
        on_device = lambda a: torch.empty(a.shape, device="meta", dtype=_torch_dtype(a))  # noqa: E731
        monkeypatch.setattr(backend.runtime, "put", on_device)
        step, state, fixed, examples = step_and_arguments(backend, *problem, optimizer)
        after = step(state, fixed, examples, Settings(*on_device(np.zeros(5))))
    assert {tensor.device.type for tensor in after.params} == {"meta"}


def _torch_dtype(array):
    return torch.float64 if array.dtype.kind == "f" else torch.int64


@pytest.mark.parametrize("tf32", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_jax_asks_a_gpu_for_full_precision_unless_told_otherwise(case, tf32):
    backend, (problem, optimizer) = ib.get_backend("jax"), CASES[case]
    with backend.runtime.scope(tf32=tf32):
        step, *arguments = step_and_arguments(backend, *problem, optimizer)
        exporter = jax.export.export(
            jax.jit(lambda: jax.tree.leaves(scan_steps(step, *arguments, None, np.ones((2, 5))))),
            platforms=["cuda"],
        )
        program = exporter().mlir_module()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)
    assert len(products) >= 2
    asked = {name for line in products for name in re.findall(r"HIGH\w*", line) or ["DEFAULT"]}
    assert asked == {"DEFAULT" if tf32 else "HIGHEST"}


@pytest.mark.parametrize(("count", "on_tensor_cores"), [(512, True), (513, False)])
def test_jax_gives_the_tensor_cores_only_short_sums(count, on_tensor_cores):
    arrays = np.ones((2, count), bool), np.ones((count, 3), np.float32)
    assert ("bf16" in str(jax.make_jaxpr(gated_sums_on_tensor_cores)(*arrays))) == on_tensor_cores
    assert (gated_sums_on_tensor_cores(*arrays) == count).all()


def test_three_bfloat16_pieces_make_a_float32_exactly():
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(50, 30)) * 10.0 ** rng.integers(-20, 20, (50, 30))).astype(np.float32)
    found = jax.jit(gated_sums_on_tensor_cores)(np.eye(50, dtype=bool), rows)
    assert (np.asarray(found) == rows).all()


def test_a_batch_taken_in_shares_gives_the_step_of_the_whole(monkeypatch):
    rng, shape = np.random.default_rng(0), (1, 8, 8)
    data = ib.Dataset.from_labels(rng.random((150, *shape)), np.arange(150) % 3)
    net = Architecture("cnn", 32).build(shape, 3, seed=0)
    recipe, found = ib.Recipe(eps=0.01, epochs=1, batch_size=150, lr=0.01), []
    for shares in 1, 4:  # as one block, and as blocks of 64, 64 and 22
        backend = retiled(ib.get_backend("torch", dtype="float64"), monkeypatch, shares=shares)
        found.append(ib.train(net, data, recipe, backend=backend).net.parameters)
    for before, whole, in_shares in zip(net.parameters, *found, strict=True):
        assert_close(in_shares - before, whole - before, 1e-10)
