"""Sweeps that start from a saved model."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.datasets.load import load_splits
from ibpbench.suite.runs.folder import RunFolder
from ibpbench.suite.runs.store import read_records
from ibpbench.suite.sweep.spec.experiment import load_experiment
from ibpbench.suite.sweep.spec.grid import expand
from tests.suite.sweep.commands import TINY, interrupt, outcome, results, sweep

TRAIN, _ = load_splits("synthetic", limit=48)
FLAGS = f"{TINY.replace('--width 8', '')} --eps 0.01"


def save(path, model="two-layer", seed=7, **settings):
    ib.save_model(ib.build_network(model, TRAIN, width=8, seed=seed, **settings), path)


@pytest.mark.parametrize(
    ("file", "model", "backend"),
    [("net.safetensors", "two-layer", "numpy"), ("net.onnx", "mlp", "torch")],
)
def test_every_seed_trains_the_saved_network(file, model, backend, out):
    save(file, model)
    flags = f"{FLAGS} --backend {backend} --model {file} --seeds 2"
    assert sweep(f"{flags} --dry-run", out).status == sweep(flags, out).status == 0
    records = read_records(out)
    assert [record.settings["model_file"] for record in records] == [file, file]
    for record in records:
        recipe = ib.Recipe(eps=0.01, batch_size=16, lr=1, epochs=3, seed=record.settings["seed"])
        run = ib.train(ib.load_model(file), TRAIN, recipe, backend=ib.get_backend(backend))
        trained = RunFolder(out).weights(record.key).read_final()
        assert all(map(np.array_equal, trained.parameters, run.net.parameters))


def test_the_contents_and_not_the_path_are_in_the_key(out):
    Path("study").mkdir()
    save("net.safetensors")
    sweep(f"{FLAGS} --model {Path('net.safetensors').absolute()}", out)
    assert str(out.parent) not in results(out)[0].read_text()
    shutil.move("net.safetensors", "study/moved.safetensors")
    Path("study/tune.toml").write_text('model = "moved.safetensors"')
    assert "1 already finished" in sweep(f"study/tune.toml {FLAGS}", out).err
    save("study/moved.safetensors", seed=8)
    assert "0 already finished" in sweep(f"study/tune.toml {FLAGS}", out).err
    assert len({record.history["loss"][0] for record in read_records(out)}) == 2


def test_a_run_from_a_saved_model_resumes_beside_named_models(out, monkeypatch):
    save("net.safetensors", "mlp", batch_norm=True)
    flags = f"{FLAGS} --backend torch --model net.safetensors mlp --width 4 8"
    interrupt(flags, out, monkeypatch, after=0.5)
    assert "resuming after epoch" in sweep(flags, out).err
    sweep(flags, out.with_name("whole"))
    assert len(results(out)) == 3
    assert outcome(out) == outcome(out.with_name("whole"))


@pytest.mark.parametrize("held_out", ["validation", "tune"])
def test_examples_that_a_model_may_have_seen_are_not_held_out(held_out, out):
    def trained(**settings):
        (key,) = ib.sweep(**shared | {"epochs": 20, "out": "first"} | settings).key
        return shutil.copy(RunFolder(Path("first")).weights(key).final, f"{key}.safetensors")

    shared = {"data": "synthetic", "limit": 48, "backend": "numpy", "epochs": 1, "out": out}
    further = shared | {held_out: 16}
    on_all, on_the_rest = trained(width=8), trained(width=8, validation=16)
    ib.save_model(ib.load_model(on_all), "foreign.onnx")
    # Training on the rest does not undo what a network saw before.
    for model in on_all, ib.load_model(on_all), "foreign.onnx", trained(model=on_all, limit=32):
        with pytest.raises(ib.InputError, match="may have been trained on them"):
            ib.sweep(model=model, **further)
    assert not out.exists()
    save("untrained.safetensors")
    unseen = [on_the_rest, trained(model=on_the_rest, validation=16), trained(width=8, limit=20)]
    assert len(ib.sweep(model=[*unseen, "untrained.safetensors"], **further)) == 4
    assert len(ib.sweep(model=on_all, unseen_validation=True, **further)) == 1


def test_a_model_whose_classes_are_in_another_order_is_another_run(out):
    data = ib.Dataset.from_labels(TRAIN.x, np.array(["a", "b"])[TRAIN.labels])
    net = ib.build_network("two-layer", data, width=8)
    nets = [net, *(net.with_classes(names) for names in [("a", "b"), ("b", "a")])]
    assert len(ib.sweep(model=nets, data=data, backend="numpy", epochs=1, out=out)) == 2


def test_a_dropped_sigmoid_is_one_plain_warning(out):
    layers = [ib.Dense(np.ones((2, TRAIN.x.shape[1]), np.float32)), ib.Sigmoid()]
    ib.save_model(ib.Network(TRAIN.x.shape[1:], layers), "net.onnx")
    said = sweep(f"{FLAGS} --backend torch --model net.onnx", out).err
    (line,) = [line for line in said.splitlines() if "Sigmoid" in line]
    assert line.startswith("ibpbench sweep: warning: net.onnx: the final Sigmoid is dropped")


def test_a_worker_is_sent_the_network_itself():
    save("net.safetensors")
    Path("tune.toml").write_text('model = "net.safetensors"')
    (spec,), saved = expand(load_experiment("tune.toml")), ib.load_model("net.safetensors")
    Path("net.safetensors").unlink()
    assert np.array_equal(pickle.loads(pickle.dumps(spec)).initial_network(TRAIN).w, saved.w)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model missing.onnx", "missing.onnx does not exist"),
        ("--model cut.safetensors", "cut.safetensors is damaged"),
        ("--model net.safetensors --width 8", "width needs a named model"),
        ("--model net.safetensors --data mnist-2v5", "784"),
        ("--model turned.safetensors --data images.npz", "but the network takes (2, 2, 3)"),
        ("--model turned.safetensors --data words.npz", "the labels do not fit"),
    ],
)
def test_a_model_that_does_not_suit_is_refused_before_anything_starts(flags, message, out):
    save("net.safetensors")
    Path("cut.safetensors").write_bytes(Path("net.safetensors").read_bytes()[:-9])
    turned = ib.Network((2, 2, 3), [ib.Flatten(), ib.Dense(np.ones((3, 12)))])
    ib.save_model(turned, "turned.safetensors")
    np.savez("images.npz", x=np.zeros((3, 3, 2, 2)), y=[0, 1, 2])
    np.savez("words.npz", x=np.zeros((2, 12)), y=["cat", "dog"])
    status, printed, said = sweep(f"{FLAGS} {flags}", out)
    assert (status, printed) == (2, "")
    assert message in said.splitlines()[-1]
    assert not out.exists()
