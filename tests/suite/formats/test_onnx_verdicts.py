"""What the commands say about an ONNX file concerns that file's own function."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from ibpbench.suite.cli.main import main
from ibpbench.suite.formats.models import load_model
from tests.suite.formats.onnx_graphs import VECTOR, draw, node, run, step, write

MODEL = Path("net.onnx")


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(words, status=0):
        assert main(words.split()) == status
        return capsys.readouterr()

    return command


@pytest.fixture
def ask(command):
    """Whether `condition` can hold on the box [low, 1], for as many outputs as inputs."""

    def ask(condition, size=1, low=0, status=0):
        lines = [f"(declare-const {kind}_{i} Real)" for kind in "XY" for i in range(size)]
        lines += [f"(assert (>= X_{i} {low}))(assert (<= X_{i} 1))" for i in range(size)]
        Path("box.vnnlib").write_text("\n".join([*lines, f"(assert {condition})"]))
        return command(f"certify {MODEL} --property box.vnnlib --backend numpy", status)

    return ask


def assert_witness_is_the_files(printed):
    assert printed.startswith("sat")
    x, y = (np.float32([re.findall(rf"{kind}_\d+ ([^)]+)", printed)]) for kind in "XY")
    np.testing.assert_allclose(y, run(MODEL, x)[1][0], rtol=1e-5)


def test_the_axes_of_an_old_unsqueeze_are_those_of_its_output(ask):
    scale = node("Unsqueeze", np.float32([1, 10]), axes=[-2, -1])
    write(MODEL, (1, 2, 2, 2), [scale, step("Mul", "x")], opset=11)
    assert ask("(>= Y_4 5)", size=8, low=0.9).out.startswith("sat")
    assert ask("(>= Y_3 5)", size=8, low=0.9).out.startswith("unsat")


@pytest.mark.parametrize(
    "tripling",
    [
        step("Mul", np.float32(3)),
        step("BatchNormalization", *np.float32([[3], [0], [0], [1]]), epsilon=0.0),
    ],
    ids=["Mul", "BatchNormalization"],
)
def test_a_tie_is_no_witness(tripling, ask):
    write(MODEL, (1, 1), [tripling])
    assert ask("(> Y_0 3)").out.strip() in ("unsat", "unknown")
    assert ask("(> Y_0 2.999)").out.startswith("sat")


def test_a_margin_below_the_rounding_error_is_not_misclassified(command):
    # The float64 nearest to 0.1 is a little above it, so 10 x - 1 is positive.
    write(MODEL, (1, 1), [step("Mul", np.float32(10)), step("Sub", np.float32(1))])
    Path("data.csv").write_text("x,label\n0.1,1\n0.0,-1\n")
    printed = command(f"certify {MODEL} --data data.csv --eps 0 --backend numpy --format json")
    first, second = json.loads(printed.out)["results"][0]["verdicts"]
    assert first in ("certified", "undecided")
    assert second == "certified"


def test_values_after_a_sigmoid(ask):
    # The logit lies in [0, 4], and the output in [0.5, 0.983].
    write(MODEL, (1, 1), [step("Mul", np.float32(4)), step("Sigmoid")])
    assert ask("(>= Y_0 2)").out.strip() == ask("(<= Y_0 0.4)").out.strip() == "unsat"
    assert_witness_is_the_files(ask("(>= Y_0 0.95)").out)


@pytest.mark.parametrize("labels", [(0, 1), (-1, 1)])
def test_a_single_sigmoid_is_the_probability_of_the_label_1(labels, command):
    write(MODEL, VECTOR, [step("MatMul", np.float32([[1], [-1], [2], [-2]])), step("Sigmoid")])
    x = np.random.default_rng(0).random((50, 4), np.float32)
    np.savez("data.npz", x=x, y=np.where(run(MODEL, x)[1][0][:, 0] > 0.5, *labels[::-1]))
    flags = "--data data.npz --eps 0 --backend numpy --format json"
    command(f"export {MODEL} --out copy.onnx")
    for words in MODEL, "copy.onnx":
        assert json.loads(command(f"certify {words} {flags}").out)["results"][0]["certified"] == 50


@pytest.mark.parametrize("squashing", ["Softmax", "LogSoftmax"])
def test_values_after_a_softmax_are_refused(squashing, ask):
    write(MODEL, (1, 2), [step(squashing)])
    for condition in "(>= Y_0 0.9)", "(<= Y_0 0)", "(or (and (<= Y_0 Y_1)) (and (<= Y_1 0.1)))":
        assert f"ends in a {squashing}" in ask(condition, size=2, status=2).err


@pytest.mark.parametrize("squashing", ["Softmax", "LogSoftmax", "Sigmoid"])
class TestADroppedSquashing:
    def test_keeps_the_order_of_the_outputs(self, squashing, ask):
        write(MODEL, (1, 2), [step("Add", np.float32([2, 0])), step(squashing)])
        assert ask("(<= Y_0 Y_1)", size=2).out.strip() == "unsat"
        printed = ask("(>= Y_0 Y_1)", size=2)
        assert_witness_is_the_files(printed.out)
        assert f"final {squashing}" in printed.err

    def test_keeps_the_class_and_is_said_once(self, squashing, command):
        write(MODEL, VECTOR, [step("MatMul", draw(4, 3)), step(squashing)])
        with pytest.warns(UserWarning, match=f"final {squashing} is dropped"):
            load_model(MODEL)
        x = np.random.default_rng(0).random((50, 4), np.float32)
        np.savez("data.npz", x=x, y=run(MODEL, x)[1][0].argmax(axis=1))
        data = "--data data.npz --classes 0 1 2 --eps 0.0001 --backend numpy"
        printed = command(f"certify {MODEL} {data} --format json")
        assert set(json.loads(printed.out)["results"][0]["verdicts"]) == {"certified"}
        said = [printed.err]
        for target in "copy.onnx", "copy.safetensors", f"folder {data}":
            said.append(command(f"export {MODEL} --out {target}").err)
        for text in said:
            (line,) = (line for line in text.splitlines() if squashing in line)
            assert re.match(r"ibpbench \w+: warning: ", line)
