"""Counterexamples and witnesses, replayed by onnxruntime on the model's file."""

import re
from fractions import Fraction

import numpy as np
import onnx
import onnxruntime
import pytest

import ibpbench as ib
from ibpbench.suite.certification.problems.properties import check_property
from ibpbench.suite.certification.prover.rounding import narrowed_to
from ibpbench.suite.certification.search.pgd import Effort
from ibpbench.suite.formats.vnnlib import parse_property
from tests.suite.certification.oracles import awkward, exact_box, fractions, random_mlp


def stored_in(dtype, net):
    return net.with_parameters([array.astype(dtype) for array in net.parameters])


@pytest.fixture
def replay(tmp_path):
    def replay(net, points):
        ib.save_model(net, tmp_path / "net.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "net.onnx")
        return session.run(None, {session.get_inputs()[0].name: np.float32(points)})[0]

    return replay


@pytest.mark.parametrize("search", [{}, {"attack": False, "bound": "complete"}])
def test_counterexamples_are_stored_points_of_the_box_that_fail(replay, search):
    rng = np.random.default_rng(0)
    net, x = stored_in(np.float32, random_mlp(rng, (6, 8, 3))), rng.random((12, 6))
    data = ib.Dataset.from_labels(x, replay(net, x).argmax(axis=1), range(3))
    found = ib.certify(net, data, eps=0.3, clip=(0, 1), **search).counterexamples
    rows, points = list(found), np.array(list(found.values()))
    lower, upper = exact_box(x[rows], 0.3, (0, 1))
    assert len(rows) >= 5
    assert (points.astype(np.float32) == points).all()
    assert ((lower <= fractions(points)) & (fractions(points) <= upper)).all()
    assert (replay(net, points).argmax(axis=1) != data.labels[rows]).all()


def test_a_half_precision_file_has_half_precision_counterexamples(tmp_path):
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 13]>
        g (float16[n, 2] x) => (float16[n, 2] y) { y = MatMul(x, w) }"""
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(2, dtype="float16"), "w"))
    onnx.save(model, path := tmp_path / "half.onnx")
    data = ib.Dataset.from_labels([[0.6, 0.5]], [0], range(2))
    point = ib.certify(ib.load_model(path), data, eps=0.1).counterexamples[0]
    assert (point.astype("float16") == point).all()
    assert np.abs(point - data.x).max() <= 0.1
    session = onnxruntime.InferenceSession(path)
    assert session.run(None, {"x": np.float16([point])})[0].argmax() == 1


def test_a_counterexample_between_two_floats_gives_way_to_a_stored_one():
    # f = 3 x - 1 fails from 1/3 down, and the smaller box ends between that and the next float32.
    net = stored_in(np.float32, ib.Network(1, [ib.Dense([[3.0]], [-1.0])]))
    data, radii = ib.Dataset([[0.5]], [1]), [1 / 6 + 1e-12, 0.2]
    small, large = (ib.certify(net, data, eps=eps).counterexamples[0] for eps in radii)
    assert np.float32(small) != small <= 1 / 3
    assert np.float32(large) == large < 1 / 3


# Y_0 = 3 X_0 + X_1, and Y_1 has a narrow spike of height 1 at X_0 = 0.875 and is otherwise 0.
FIRST = ib.Dense([[1, 0], [0, 1], *[[1024, 0]] * 3], [0, 0, -895, -896, -897])
LAST = ib.Dense([[3, 1, 0, 0, 0], [0, 0, 1, -2, 1]])
NET = stored_in(np.float32, ib.Network(2, [FIRST, ib.ReLU(), LAST]))


def witness(formula, backend="numpy", effort=Effort(4, 10)):  # noqa: B008
    declared = "".join(f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1"))
    spec = parse_property(f"{declared} (assert (and {formula}))")
    printed = str(check_property(NET, spec, ib.get_backend(backend), effort))
    return [Fraction(x) for x in re.findall(r"X_\d ([^)]+)", printed)]


def is_float32(x):
    return Fraction(float(np.float32(float(x)))) == x


def test_a_witness_is_stored_in_every_input_that_can_be(replay):
    x, fixed = witness("(< 0.1 X_0 0.7) (= X_1 0.1) (>= Y_0 2.1)")
    assert is_float32(x)
    assert Fraction("0.69") < x < Fraction("0.7")
    assert fixed == Fraction("0.1")
    assert replay(NET, [[x, fixed]])[0, 0] >= 2.1


@pytest.mark.parametrize("search", [{}, {"backend": "torch", "effort": None}])
def test_a_tie_at_the_centre_gives_way_to_a_witness_that_replays(replay, search):
    point = witness("(<= 0.2 X_0 0.4) (= X_1 0) (<= Y_0 0.9)", **search)
    assert all(map(is_float32, point))
    assert float(replay(NET, [point])[0, 0]) < 0.9


def test_a_tie_gives_way_to_a_witness_that_only_branching_finds(replay):
    point = witness("(<= 0.1 X_0 99) (= X_1 0) (or (<= Y_0 0.3) (>= Y_1 0.5))", "torch")
    assert all(map(is_float32, point))
    assert replay(NET, [point])[0, 1] > 0.5


@pytest.mark.parametrize("backend", ["numpy", "torch"])
def test_a_box_whose_only_witness_is_no_float_still_has_it(backend):
    formula = "(<= 0.1 X_0 0.1) (<= 0 X_1 0.5) (<= Y_0 0.3000001)"
    assert witness(formula, backend)[0] == Fraction("0.1")
    assert witness("(= X_0 0.1) (= X_1 0) (= Y_0 0.3)", backend) == [Fraction("0.1"), 0]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_a_box_is_narrowed_to_the_nearest_values_of_a_precision(dtype):
    ends = awkward(np.random.default_rng(0), (200,), 40)
    low, high = narrowed_to(np.dtype(dtype), ends, ends)
    with np.errstate(over="ignore"):
        assert ((high <= ends) & (ends <= low)).all()
        assert (np.nextafter(high.astype(dtype), low.astype(dtype)) == low).all()
        assert ((low == high) == (ends.astype(dtype) == ends)).all()
