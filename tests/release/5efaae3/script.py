"""A user's script, which passes objects to a sweep. Its function's source is in a run's key."""

import sys

import ibpbench as ib

SCALE = 0.5


def scaled(batch):
    return SCALE * batch.loss(batch.margin_bounds())


if __name__ == "__main__":
    data = ib.load_dataset("images.npz", classes=[0, 2])
    net = ib.load_model("models/two-layer.safetensors")
    settings = {"eps": 0.02, "epochs": 1, "lr": 0.1, "keep_weights": False, "out": sys.argv[1]}
    ib.sweep(data=data, model=net, objective=scaled, validation=6, **settings)
