"""Write the files of release 5efaae3. It is run once, with that release: see README.md."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

import ibpbench as ib
from ibpbench.suite.runs.weights import WeightFiles

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape).astype(np.float32)


def write_models():
    body = [ib.Conv(normal(2, 1, 2, 2), padding=1, dilation=2, groups=2), ib.Tanh()]
    layers = [
        ib.Clamp(0.125, 0.875),
        ib.Pad([(0, 0), (1, 0), (0, 1)]),
        ib.Conv(normal(2, 1, 2, 2), normal(2)),
        ib.BatchNorm(normal(2), normal(2), normal(2), 1 + normal(2) ** 2),
        ib.LeakyReLU(0.25),
        ib.Residual(body, [ib.Affine(normal(2, 1, 1), normal(2, 1, 1))]),
        ib.MaxPool(3, stride=2, ceil_mode=True),
        ib.AvgPool(2, padding=1, count_padding=False),
        ib.Permute((1, 2, 0)),
        ib.Reshape((8,)),
        ib.Sigmoid(),
        ib.Dense(normal(2, 8), normal(2)),
    ]
    nets = {"layers": ib.Network((1, 6, 6), layers), "two-layer": ib.TwoLayerNet.random(4, 36, 0)}
    data = ib.load_dataset("images.npz", classes=[0, 2], limit=6)
    Path("models").mkdir()
    expected, reference = {}, ib.get_backend("numpy")
    for name, net in nets.items():
        for path in f"models/{name}.safetensors", f"models/{name}.onnx":
            ib.save_model(net, path)
            loaded = ib.load_model(path)
            labels = data.y if isinstance(loaded, ib.TwoLayerNet) else data.labels
            expected[path] = {
                "trained": [list(array.shape) for array in loaded.parameters],
                "margins": reference.margins(loaded, data.x, labels, eps=0.01).tolist(),
            }
    Path("models.json").write_text(json.dumps(expected) + "\n")


def write_runs():
    write = WeightFiles.write_checkpoint

    def keep_the_second(files, checkpoint):
        write(files, checkpoint)
        if checkpoint.position == "epoch 2" and "width16" in files.folder.name:
            shutil.copy(files.checkpoint, f"checkpoints/{files.folder.name}.safetensors")

    WeightFiles.write_checkpoint = keep_the_second
    Path("checkpoints").mkdir()
    for name in "images", "tuned", "last_batch":
        ib.sweep(f"{name}.toml", out=name)
    subprocess.run([sys.executable, "script.py", "script"], check=True)
    for locks in list(Path().rglob(".locks")):
        shutil.rmtree(locks)


if __name__ == "__main__":
    write_models()
    write_runs()
