"""Data that a model expects in another order, normalised, or with its labels in another order."""

import gzip
import json
import shlex
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.suite.cli.main import main
from ibpbench.suite.formats.vnnlib import read_property

COUNT = 60
CHW, HWC, CWH = (0, 1, 2, 3), (0, 2, 3, 1), (0, 1, 3, 2)


def study(shape, *, taken=CHW, inputs=None, mean=0.0, std=1.0, outputs=3):
    """Images (n, C, H, W), and the classes that a linear model gives them as it expects them."""
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (COUNT, *shape), np.uint8)
    mean, std = (np.reshape(values, (-1, 1, 1)) for values in (mean, std))
    x = ((images / 255 - mean) / std).transpose(taken)
    flat = x.reshape(COUNT, -1)
    weight = rng.normal(size=(outputs, flat.shape[1])).astype(np.float32)
    weight += np.linspace(-1, 1, outputs, dtype=np.float32)[:, None] / 2  # brightness counts
    bias = -(weight @ flat.mean(axis=0)).astype(np.float32)
    logits = flat @ weight.T + bias
    net = ib.Network(inputs or x.shape[1:], [ib.Flatten(), ib.Dense(weight, bias)])
    ib.save_model(net, "net.safetensors")
    return net, images, logits.argmax(axis=1) if outputs > 1 else (logits[:, 0] > 0).astype(int)


def save_rows(images, labels, order=CHW, name="data.csv"):
    rows = np.c_[labels, images.transpose(order).reshape(COUNT, -1)]
    np.savetxt(name, rows, "%d", ",")
    return name


def save_arrays(x, y):
    np.savez("data.npz", x=x, y=y)
    return "data.npz"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IBPBENCH_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def run(capsys):
    def run(data, flags="", command="certify --format json", status=0):
        words = f"{command} net.safetensors --data {data} --eps 0.001 --backend numpy --no-attack"
        assert main(shlex.split(f"{words} {flags}")) == status
        printed = capsys.readouterr()
        result = json.loads(printed.out) if printed.out.startswith("{") else None
        error = result and result["results"][0]["clean_error"]
        return SimpleNamespace(error=error, out=printed.out, err=printed.err)

    return run


def assert_mended_by(run, data, flags):
    before, after = run(data), run(data, flags)
    assert before.error > 0.2
    assert after.error == 0
    assert "warning" not in after.err


def test_a_single_logit_that_is_positive_for_the_label_1(run):
    _, images, labels = study((1, 4, 4), outputs=1)
    assert_mended_by(run, save_rows(images, labels), "--output-labels 1 0")
    assert run("data.csv", "--classes 1 0").error == 0


def test_outputs_in_another_order_than_the_sorted_labels(run):
    _, images, labels = study((1, 4, 4))
    data = save_arrays(images, np.array(["sea lion", "ant", "bee"])[labels])
    assert_mended_by(run, data, "--output-labels 'sea lion' ant bee")
    assert run(data, "--classes bee ant --output-labels 'sea lion' ant bee").error == 0
    assert "--output-labels" in run(data, "--classes bee ant", status=2).err


def test_a_flat_model_that_takes_its_channels_last(run):
    _, images, labels = study((3, 5, 6), taken=HWC, inputs=90)
    assert_mended_by(run, save_arrays(images.transpose(HWC), labels), "--model-order hwc")


@pytest.mark.parametrize(
    ("channels", "taken", "stored"), [(3, HWC, CHW), (3, HWC, HWC), (2, CHW, HWC)]
)
def test_the_shape_of_the_models_input_settles_the_order(run, channels, taken, stored):
    _, images, labels = study((channels, 5, 6), taken=taken)
    result = run(save_arrays(images.transpose(stored), labels))
    assert result.error == 0
    assert "Pixels are put from the order" in result.out


def test_transposed_images(run):
    _, images, labels = study((1, 6, 6), taken=CWH)
    assert_mended_by(run, save_arrays(images, labels), "--model-order cwh")


@pytest.mark.parametrize(
    ("shape", "taken", "inputs", "stored", "flags"),
    [
        ((3, 5, 6), CHW, None, HWC, "--data-order hwc"),
        ((1, 5, 6), CHW, None, CWH, "--data-order cwh"),
        ((1, 5, 6), CHW, (5, 6), CWH, "--data-order cwh"),
        ((3, 5, 6), HWC, None, CHW, "--data-order chw"),
        ((3, 5, 5), CHW, 75, HWC, "--data-order hwc"),
        ((3, 5, 5), HWC, 75, CHW, "--data-order chw --model-order hwc"),
    ],
)
def test_rows_in_another_order_than_the_models(run, shape, taken, inputs, stored, flags):
    _, images, labels = study(shape, taken=taken, inputs=inputs)
    assert_mended_by(run, save_rows(images, labels, stored), flags)
    assert run(save_rows(images, labels, taken)).error == 0


def test_a_model_that_expects_normalised_values(run):
    _, images, labels = study((1, 6, 6), mean=0.5, std=0.25)
    data = save_rows(images, labels)
    assert run(data).error > 0.2
    stated = run(data, "--mean 0.5 --std 1/4")
    assert stated.error == 0
    assert "(x - 0.5) / 0.25" in stated.out


@pytest.mark.parametrize(("taken", "inputs"), [(CHW, None), (CHW, 90), (HWC, None), (HWC, 90)])
def test_each_channel_has_its_own_mean_in_any_order(taken, inputs):
    stated = {"mean": [0.1, 0.5, 0.9], "std": [0.1, 1, 0.3]}
    net, images, labels = study((3, 5, 6), taken=taken, inputs=inputs, **stated)
    data, order = ib.Dataset.from_labels(images / 255, labels), "chw" if taken == CHW else "hwc"
    assert ib.certify(net, data, eps=0, model_order=order, **stated).counts["certified"] == COUNT


@pytest.mark.parametrize("two_layer", [False, True])
def test_eps_and_counterexamples_stay_in_the_datas_units(two_layer):
    net = ib.TwoLayerNet([[1.0]], [1]) if two_layer else ib.Network(1, [ib.Dense([[1.0]])])
    data, stated = ib.Dataset([[0.75]], [1]), {"mean": 0.5, "std": 0.3}
    inside, edge = (ib.certify(net, data, eps=eps, **stated) for eps in (0.25 - 1e-12, 0.25))
    assert (inside.verdicts.item(), edge.verdicts.item()) == ("certified", "attacked")
    assert (inside.radii.item(), edge.counterexamples[0].item()) == (0.2499, 0.5)


def test_python_warns_too_and_only_where_the_error_is_near_chance():
    net, images, labels = study((1, 4, 4))
    with pytest.warns(UserWarning, match="chance: 67%.*if the model is trained.*--mean"):
        ib.certify(net, ib.Dataset.from_labels(images / 255, np.roll(labels, 1)), eps=0)
    labels[:12] = (labels[:12] + 1) % 3
    with warnings.catch_warnings(action="error"):
        result = ib.certify(net, ib.Dataset.from_labels(images / 255, labels), eps=0)
    assert result.clean_error == 0.2


def test_the_usual_containers_need_no_flag(run):
    _, images, labels = study((1, 4, 4))
    Path("pair").mkdir()
    np.save("pair/X.npy", np.float32(images / 255))
    np.save("pair/y.npy", labels)
    Path("data.csv.gz").write_bytes(gzip.compress(Path(save_rows(images, labels)).read_bytes()))
    for data in save_arrays(images[:, 0], np.eye(3)[labels]), "pair", "data.csv.gz":
        assert run(data).error == 0


def test_export_writes_the_models_order_of_pixels_and_labels(run):
    _, images, labels = study((3, 2, 2), outputs=1)
    data = save_rows(images, labels, HWC)
    run(data, "--data-order hwc --output-labels 1 0 --limit 4 --all --out out", "export")
    box = read_property("out/example_0_eps_0.001.vnnlib").regions[0].box
    np.testing.assert_allclose([float(s.lower) for s in box], images[0].ravel() / 255 - 0.001)
    assert main(["certify", "out/instances.csv", "--backend", "numpy", "--no-attack"]) == 0
    assert Path("out/instances-results/results.csv").read_text().count(",unsat,") == 4


def test_export_normalises_in_the_model_and_keeps_the_boxes_raw(run):
    _, images, labels = study((1, 6, 6), mean=0.5, std=0.25)
    data = save_rows(images, labels)
    run(data, "--mean 0.5 --std 0.25 --limit 1 --all --out out", "export")
    box = read_property("out/example_0_eps_0.001.vnnlib").regions[0].box
    np.testing.assert_allclose([float(s.upper) for s in box], images[0].ravel() / 255 + 0.001)
    assert (
        ib.certify(ib.load_model("out/model.onnx"), ib.load_dataset(data), eps=0).clean_error == 0
    )


@pytest.mark.parametrize(
    ("data", "flags", "message"),
    [
        ("data.npz", "--data-order hwc", "--data-order is for flat rows"),
        ("data.npz", "--model-order cwh", "the network takes (3, 5, 6)"),
        ("data.csv", "--model-order hwc", "give their order too"),
        ("data.csv", "--mean 1 2", "--mean has 2 values"),
        ("data.csv", "--mean nan", "--mean must be finite"),
        ("data.csv", "--std 1 0 1", "--std must be positive"),
        ("data.csv", "--output-labels 0 1", "needs 3 labels"),
        ("data.csv", "--output-labels 0 1 1", "different labels"),
        ("data.csv", "--output-labels 0 1 3", "the label '2'"),
        ("data.csv", "--property p.vnnlib", "does not go with --property"),
    ],
)
def test_what_cannot_be_meant_is_refused_in_one_line(run, data, flags, message):
    _, images, labels = study((3, 5, 6))
    save_rows(images, labels), save_arrays(images, labels)
    (line,) = run(data, flags, status=2).err.splitlines()
    assert message in line
