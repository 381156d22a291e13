"""Write this folder's files. It is run once, with the release on the path: see README.md."""

import inspect
import json
import re
import shutil
from pathlib import Path

import numpy as np
import surface

import ibpbench as ib
from ibpbench.suite.cli.main import main
from ibpbench.suite.runs.weights import WeightFiles

rng = np.random.default_rng(0)


def write_data():
    labels = np.arange(60) % 3
    images = (rng.integers(0, 128, (60, 6, 6)) + 60 * labels[:, None, None]).astype(np.uint8)
    images[labels == 0, :3] += 100
    splits = {"x_train": images[:45], "y_train": labels[:45]}
    np.savez("images.npz", **splits, x_test=images[45:], y_test=labels[45:])
    rows = [f"{'ab'[i % 2]},{i % 7},{9 * (i % 2)},{i % 5}.5\n" for i in range(16)]
    Path("table.csv").write_text("".join(["kind,p,q,r\n", *rows]))


def write_runs():
    write, written = WeightFiles.write_checkpoint, []

    def keep_the_second(files, checkpoint):
        write(files, checkpoint)
        written.append(files.folder)
        if written.count(files.folder) == 2 and "width16" in files.folder.name:
            shutil.copy(files.checkpoint, f"checkpoints/{files.folder.name}.safetensors")

    WeightFiles.write_checkpoint = keep_the_second
    Path("checkpoints").mkdir()
    for name in "images", "table":
        assert main(["sweep", f"{name}.toml", "--out", name]) == 0
        shutil.rmtree(f"{name}/.locks")
        for figure in Path(name).glob("overview.*"):
            figure.unlink()


def write_models():
    def normal(*shape):
        return rng.standard_normal(shape).astype(np.float32)

    layers = [
        ib.Normalize([0.5], [0.25]),
        ib.Conv(normal(3, 1, 3, 2), normal(3), stride=(1, 2), padding=(1, 2)),
        ib.ReLU(),
        ib.MaxPool(2, stride=1),
        ib.Conv(normal(2, 3, 1, 1), frozen=True),
        ib.AvgPool((2, 1)),
        ib.Flatten(),
        ib.Dense(normal(5, 16), normal(5)),
        ib.ReLU(),
        ib.Dense(normal(3, 5), frozen=True),
    ]
    nets = {"layers": ib.Network((1, 6, 6), layers), "two-layer": ib.TwoLayerNet.random(8, 36, 0)}
    Path("models").mkdir()
    expected, reference = {}, ib.get_backend("numpy")
    for name, net in nets.items():
        data = ib.load_dataset("images.npz", classes=[0, 2] if name == "two-layer" else None)
        for path in f"models/{name}.safetensors", f"models/{name}.onnx":
            ib.save_model(net, path)
            loaded = ib.load_model(path)
            labels = data.y if isinstance(loaded, ib.TwoLayerNet) else data.labels
            expected[path] = {
                "trained": [list(array.shape) for array in loaded.parameters],
                "margins": reference.margins(loaded, data.x[:6], labels[:6], eps=0.01).tolist(),
            }
    Path("models.json").write_text(json.dumps(expected) + "\n")


def write_surface():
    root = Path(ib.__file__).parents[1]
    manual = "".join(p.read_text() for p in root.glob("docs/*.md") if p.stem != "architecture")
    manual = manual.replace("`layered`", "")  # a word in model files, and not `Backend.layered`
    names = [*ib.__all__, *(f"theory.{name}" for name in ib.theory.__all__)]
    documented = {}
    for name in names:
        if inspect.isclass(kind := surface.resolve(name)) and name != "InputError":
            documented[name] = [
                m for m in surface.members(kind) if re.search(rf"[`.]{m}\b", manual)
            ]
    methods = [
        f"{name}.{member}"
        for name, members in documented.items()
        for member in members
        if callable(getattr(surface.resolve(name), member, None))
    ]
    made_by_us = "Backend", "Run", "InputError", "theory"
    called = [name for name in [*names, *methods] if name not in made_by_us]
    signatures = {name: surface.parameters(surface.resolve(name)) for name in called}
    parts = {"signatures": signatures, "members": documented, "flags": surface.all_flags()}
    for name, part in parts.items():
        lines = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in part.items())
        Path(f"{name}.json").write_text(f"{{\n{lines}\n}}\n")
    Path("names.json").write_text(json.dumps(names) + "\n")


if __name__ == "__main__":
    write_data()
    write_runs()
    write_models()
    write_surface()
