"""A small CNN and its data, on which the objectives are tested."""

import numpy as np
import torch
from torch import nn

import ibpbench as ib
from ibpbench.backends.network.layers import held

SHAPE, CLASSES, EPS = (2, 5, 4), 3, 0.03
X = np.random.default_rng(0).uniform(-0.1, 1.1, (12, *SHAPE)).clip(0, 1)
Y = np.arange(len(X)) % CLASSES
DATA = ib.Dataset.from_labels(X, Y)


def small_cnn(batch_norm=True):
    """Its batch norms have scales of both signs, and each ReLU has stable and unstable neurons."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        model = nn.Sequential(
            nn.Conv2d(2, 3, 3, stride=2, padding=1),
            nn.BatchNorm2d(3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(18, 7),
            nn.BatchNorm1d(7),
            nn.ReLU(),
            nn.Linear(7, CLASSES),
        ).double()
        for norm in model[1], model[5]:
            nn.init.normal_(norm.weight)
            nn.init.normal_(norm.bias, mean=0.5)
    if not batch_norm:
        del model[5], model[1]
    return ib.Network(SHAPE, [ib.Normalize(0.4, 0.3), *ib.from_torch(model, SHAPE).layers])


def flat(parts):
    return np.concatenate([np.ravel(part) for part in parts])


def state_of(net):
    """Every array of the network, with batch norm's statistics."""
    return flat(net.as_network().graph.arrays(held))
