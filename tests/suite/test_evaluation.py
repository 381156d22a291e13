"""Labels go to a network's outputs by name, wherever the network came from and is used."""

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.suite.evaluation import as_classifier, is_rematched, labels_for

TORCH = ib.get_backend("torch")


def network(outputs, classes=None):
    return ib.Network(1, [ib.Dense(np.ones((outputs, 1)))], classes=classes)


def labelled(labels, classes=None):
    return ib.Dataset.from_labels(np.ones((len(labels), 1)), labels, classes)


def clusters(names):
    """Examples whose largest feature is that of their class."""
    index = np.arange(30 * len(names)) % len(names)
    noise = np.random.default_rng(0).random((len(index), len(names)))
    return 0.8 * np.eye(len(names))[index] + 0.2 * noise, np.array(names)[index]


@pytest.mark.parametrize(
    ("net", "data", "expected", "rematched"),
    [
        (network(3, ["c", "a", "b"]), labelled(["a", "c"]), [1, 0], True),
        (network(3, [1, 2, 3]), labelled([1, 2]), [0, 1], True),
        (network(2, ["a", "b"]), labelled(["b", "a"], ["z", "b", "a"]), [1, 0], True),
        (network(1, [1, 0]), labelled([0, 1]), [-1, 1], True),
        (network(1, [1, 0]), labelled([-1, 1]), [-1, 1], False),
        (network(1, [-1, 1]), labelled([-1, 1]), [1, -1], True),
        (network(2, [2, 5]), labelled([-1, 1]), [1, 0], False),
        (network(1, [1, -1]), labelled([5, 2]), [-1, 1], False),
        (network(3), labelled(["b", "c", "a"]), [1, 2, 0], False),
        (network(10), labelled([5, 2]), [5, 2], False),
        (network(10, list(range(10))), labelled([5, 2]), [5, 2], False),
    ],
)
def test_labels_find_their_outputs(net, data, expected, rematched):
    assert labels_for(net, data).tolist() == expected
    assert labels_for(as_classifier(net, data), data).tolist() == expected
    assert is_rematched(net, data) == rematched


@pytest.mark.parametrize(
    ("net", "labels", "cause"),
    [
        (network(3, [1, 2, 3]), [0, 1, 2], "the label '0'"),
        (network(1, [2, 5]), [3, 8], "the label '3'"),
        (network(1, [0, 1]), [1, -1], "the label '-1'"),
        (network(3), [1, 2], "not clear"),  # of 0 to 2, or of 1 to 3?
        (network(3), [0, 3], "not clear"),
        (network(3), [-1, 2], "not clear"),
        (network(3), ["cat", "dog"], "not clear"),
        (network(1), [0, 1, 2], "two classes"),
    ],
)
def test_a_label_that_is_lacking_or_in_doubt_is_refused(net, labels, cause):
    data = labelled(labels)
    with pytest.raises(ib.InputError, match=cause):
        ib.certify(net, data, eps=0)
    with pytest.raises(ib.InputError, match=cause):
        ib.train(net, data, ib.Recipe(lr=0.1), backend=TORCH)


@pytest.mark.parametrize("suffix", [".safetensors", ".onnx"])
def test_a_trained_model_knows_its_classes_in_a_file_that_lacks_one(suffix, tmp_path):
    x, y = clusters([1, 2, 3])
    data, some = ib.Dataset.from_labels(x, y), ib.Dataset.from_labels(x[y < 3], y[y < 3])
    recipe = ib.Recipe(optimizer="adam", lr=0.05, epochs=30)
    start = ib.build_network("mlp", data, width=16)
    run = ib.train(start, data, recipe, backend=TORCH, held_out=some)
    assert run.history["held_out_clean_error"][-1] == 0
    ib.save_model(run.net, tmp_path / f"net{suffix}")
    net = ib.load_model(tmp_path / f"net{suffix}")
    assert (start.classes, net.classes) == (None, ("1", "2", "3"))
    assert ib.certify(net, some, eps=0).clean_error == 0
    assert ib.certify(net, some, eps=0, output_labels=[2, 1, 3]).clean_error == 1
    further = ib.train(net, ib.Dataset.from_labels(x, y, [3, 1, 2]), recipe, backend=TORCH)
    assert further.history["clean_error"][0] == 0
    assert further.net.classes == net.classes


def test_the_flow_keeps_the_classes_of_its_start():
    x, y = clusters(["no", "yes"])
    flow = {"time": 1, "evaluations": 1, "tol": 0.5, "backend": ib.get_backend("numpy")}
    net = ib.gradient_flow(ib.TwoLayerNet.random(16, 2), ib.Dataset.from_labels(x, y), **flow).net
    assert net.classes == ("no", "yes")
    swapped = ib.gradient_flow(net, ib.Dataset.from_labels(x, y, ["yes", "no"]), **flow)
    assert swapped.history["clean_error"].tolist() == [0, 0]


@pytest.mark.filterwarnings("ignore:.*Sigmoid is dropped")
@pytest.mark.parametrize("copies", [[], [".safetensors"], [".onnx"], [".onnx", ".safetensors"]])
@pytest.mark.parametrize("other", [0, -1])
def test_one_sigmoid_is_the_probability_of_the_label_1(copies, other, tmp_path):
    net = ib.Network(2, [ib.Dense(np.float32([[4, -4]])), ib.Sigmoid()])
    for suffix in copies:
        ib.save_model(net, tmp_path / f"net{suffix}")
        net = ib.load_model(tmp_path / f"net{suffix}")
    x, y = clusters([1, other])
    data = ib.Dataset.from_labels(x, y)
    assert ib.certify(net, data, eps=0.01).certified_error == 0
    run = ib.train(net, data, ib.Recipe(epochs=1, lr=0.01), backend=TORCH)
    assert run.history["clean_error"].tolist() == [0, 0]
    words = ib.Dataset.from_labels(x, np.where(y == 1, "yes", "no"))
    with pytest.raises(ib.InputError, match="--output-labels"):
        ib.certify(net, words, eps=0)
    assert ib.certify(net.with_classes(("yes", "no")), words, eps=0).clean_error == 0


def test_one_sigmoid_may_be_flattened():
    net = ib.Network((1, 1), [ib.Conv(np.ones((1, 1, 1))), ib.Sigmoid(), ib.Flatten()])
    data = ib.Dataset.from_labels([[-3.0], [3.0]], [1, 1], range(2))
    assert ib.certify(net, data, eps=0.1).verdicts.tolist() == ["misclassified", "certified"]
