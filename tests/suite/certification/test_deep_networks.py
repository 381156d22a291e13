"""Networks so deep that IBP's rounding bound at a point settles nothing."""

import numpy as np
import onnxruntime
import pytest
import torch

import ibpbench as ib
from ibpbench.suite.certification.problems.properties import check_property
from ibpbench.suite.certification.prover.claims import Claim
from ibpbench.suite.certification.prover.prover import Prover
from ibpbench.suite.certification.search.pgd import Effort
from ibpbench.suite.formats.vnnlib import parse_property

DIGITS = ib.load_dataset("mnist-2v5", limit=8)


def wrong_in_torch(net, x, labels):
    module, x = ib.to_torch(net).eval(), torch.tensor(np.array(x), dtype=torch.float32)
    return module(x.view(-1, *net.input_shape)).argmax(1).numpy() != labels


def deep_mlp(data, depth=24):
    return ib.build_network("mlp", data, width=64, depth=depth, init="he")


def residual_network(data, blocks=14):
    rng = np.random.default_rng(0)

    def draw(*shape):
        return (rng.standard_normal(shape) * np.sqrt(2 / np.prod(shape[1:]))).astype(np.float32)

    def block():
        first, second = (ib.Conv(draw(8, 8, 3, 3), padding=1) for _ in range(2))
        return ib.Residual([first, ib.ReLU(), second], [])

    stem, head = ib.Conv(draw(8, 1, 7, 7), stride=7), ib.Dense(draw(2, 128))
    return ib.Network(data.shape, [stem, *(block() for _ in range(blocks)), ib.Flatten(), head])


@pytest.mark.parametrize("build", [deep_mlp, residual_network])
def test_the_clean_and_attack_errors_are_those_of_the_network_when_it_is_run(build):
    net = build(DIGITS)
    assert not Prover(net, Claim.of_classifier(2)).refutes(DIGITS.x, DIGITS.labels).any()
    result = ib.certify(net, DIGITS, eps=0.3, backend=ib.get_backend("torch"), restarts=5)
    wrong = wrong_in_torch(net, DIGITS.x, DIGITS.labels)
    assert (result.verdicts == "misclassified").tolist() == wrong.tolist()
    assert 0 < result.clean_error < result.attack_error == result.certified_error == 1
    rows, points = zip(*result.counterexamples.items(), strict=True)
    assert wrong_in_torch(net, points, DIGITS.labels[list(rows)]).all()


def test_a_deep_network_that_ties_everywhere_is_always_wrong():
    net = deep_mlp(DIGITS)
    dead = [*net.layers[:-1], ib.Dense(-np.ones((4, 64))), ib.ReLU(), ib.Dense(np.eye(2, 4))]
    assert ib.certify(ib.Network(net.input_shape, dead), DIGITS, eps=0).clean_error == 1


def deep_answer(net, condition):
    declared = [f"(declare-const {name} Real)" for name in ("X_0", "X_1", "Y_0", "Y_1")]
    spec = parse_property(f"{''.join(declared)}(assert (and (< 0 X_0 1) (< 0 X_1 1) {condition}))")
    return check_property(net, spec, ib.get_backend("numpy"), Effort(16, 10))


def test_a_property_of_a_deep_network_has_its_witness(tmp_path):
    net = deep_mlp(ib.Dataset.from_labels(np.eye(2), [0, 1]))
    ib.save_model(net, tmp_path / "net.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx")

    def first_output(x):
        return session.run(None, {session.get_inputs()[0].name: np.float32([x])})[0][0, 0]

    level = first_output([0.5, 0.5]) + 0.01
    answer = deep_answer(net, f"(>= Y_0 {level:.6f})")
    assert answer.result == "sat"
    assert first_output([float(x) for x in answer.inputs]) >= level


def test_rounding_alone_is_no_witness():
    body = deep_mlp(ib.Dataset.from_labels(np.eye(2), [0, 1])).layers[:-1]
    # Both outputs are the same sum, in two orders. And a sigmoid is below 1, however it rounds.
    weights = np.random.default_rng(0).random(64)
    both = ib.Dense(np.vstack([np.eye(64), np.eye(64)[::-1]]))
    twins = ib.Dense([np.r_[weights, 0 * weights], np.r_[0 * weights, weights[::-1]]])
    assert deep_answer(ib.Network(2, [*body, both, twins]), "(> Y_0 Y_1)").result == "unknown"
    saturated = ib.Network(2, [*body, ib.Dense(np.ones((2, 64)), [99, 99]), ib.Sigmoid()])
    assert deep_answer(saturated, "(>= Y_0 1)").result == "unknown"
