"""A small CNN and its data, both for the product and for `plain_objectives`."""

from functools import partial

import numpy as np
import torch
from torch import nn

import ibpbench as ib
from ibpbench.backends.layer_tree import arrays_of, held
from ibpbench.backends.noise import uniform
from ibpbench.backends.torch import ops
from tests.backends import plain_objectives as plain

X = np.random.default_rng(0).uniform(-0.1, 1.1, (12, *plain.SHAPE)).clip(0, 1)
Y = np.arange(len(X)) % plain.CLASSES
DATA = ib.Dataset.from_labels(X, Y)
EPS = 0.03


def network_of(model):
    return ib.Network(plain.SHAPE, list(map(_layer_of, model)))


def _layer_of(module):
    arrays = [tensor.numpy().copy() for tensor in module.state_dict().values()]
    match module:
        case plain.Scaling():
            return ib.Normalize(plain.MEAN, plain.STD)
        case nn.Conv2d():
            return ib.Conv(*arrays, stride=module.stride, padding=module.padding)
        case nn.Linear():
            return ib.Dense(*arrays)
        case nn.BatchNorm1d() | nn.BatchNorm2d():
            return ib.BatchNorm(*arrays[:4], epsilon=module.eps, momentum=module.momentum)
    return {nn.ReLU: ib.ReLU, nn.Flatten: ib.Flatten}[type(module)]()


def flat(parts):
    return np.concatenate([np.ravel(part) for part in parts])


def state_of(net):
    """Every array of the network, with batch norm's statistics."""
    return flat(arrays_of(net.as_network().layers, held))


def plain_step(model, rows, eps, progress, key):
    """Its attacks start where the product's do."""
    noise = partial(uniform, ops, torch.tensor(float(key), dtype=torch.float64), 1)
    return plain.Step(model, torch.tensor(X[rows]), Y[rows].tolist(), eps, progress, noise)
