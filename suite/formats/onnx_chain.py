"""A `Network` built up operator by operator, beside the shape that the ONNX tensor has."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibpbench.backends.layers import Conv, Dense, Flatten, Layer, Normalize, Shape
from ibpbench.backends.memory import require_memory
from ibpbench.backends.networks import Network
from ibpbench.errors import InputError

_ORDINARY = 1e100  # a factor within this of 1 can be a divisor, with no overflow or underflow


class Chain:
    """The layers so far. `shape` is the ONNX tensor's, batch axis included.

    No two constants are ever combined, so every weight is the file's own. Only a `Normalize`'s
    `std` may be rounded, which the certificate allows for.
    """

    def __init__(self, shape: Shape) -> None:
        self.shape, self._batch = shape, shape[0] if len(shape) > 1 else 1
        self._layers: list[Layer] = []
        self._input_shape = self._held = self._example_shape()  # what the next layer is given

    def network(self) -> Network:
        """The finished network, whose output is a vector."""
        if len(self._held) > 1 or not self._layers:
            self._append(Flatten())
        return Network(self._input_shape, self._layers)

    def reshape(self, shape: Shape) -> None:
        """Give the same values, in the same order, another shape."""
        if self._batch > 1 and shape[:1] != (self._batch,):
            raise InputError(f"the shape {list(shape)} mixes the examples of a batch")
        self.shape = shape
        if len(self._example_shape()) == 1:
            self._flatten()
        elif not self._layers:
            self._input_shape = self._held = self._example_shape()
        elif self._held != self._example_shape():
            self._flatten()

    def add_pointwise(self, layer: Layer) -> None:
        """Add a layer that treats every value alike."""
        self._append(layer)

    def add_dense(self, layer: Dense) -> None:
        """Add a layer that takes the last axis, which must be the whole example."""
        if not self.shape or math.prod(self.shape[:-1]) != self._batch:
            raise InputError(f"it takes vectors but is given {list(self.shape)}: flatten first")
        self._flatten()
        self._append(layer)
        self.shape = (*self.shape[:-1], *self._held)

    def add_spatial(self, layer: Layer) -> None:
        """Add a convolution or a pooling layer."""
        if self.shape != (self._batch, *self._held) or len(self._held) != 3:
            raise InputError(
                f"it is given {list(self.shape)}, but only images (batch, channels, height, width) "
                "that have not been flattened, reshaped or shifted pixel by pixel are supported"
            )
        self._append(layer)
        self.shape = (self._batch, *self._held)

    def shift(self, constant: NDArray[Any]) -> None:
        """x → x + constant."""
        values, last = self._by_channel(constant), self._layers[-1:]
        if last and isinstance(last[0], Dense | Conv) and last[0].bias is None:
            self._layers[-1] = replace(last[0], bias=values)
        else:
            self._append(Normalize(-values, np.ones_like(values)))

    def scale(self, factor: NDArray[Any], divisor: NDArray[Any]) -> None:
        """x → x factor / divisor."""
        factor, divisor = map(self._by_channel, np.broadcast_arrays(factor, divisor))
        if factor.shape != divisor.shape:  # the divisor alone varied within a channel
            factor = np.repeat(factor, len(divisor) // len(factor))
        if not divisor.all():
            raise InputError("it divides by zero")
        factor, divisor = factor * np.sign(divisor), np.abs(divisor)
        gain = factor.astype(np.float64)
        if ((gain > 1 / _ORDINARY) & (gain < _ORDINARY)).all():
            self._divide(divisor if (gain == 1).all() else divisor / gain)
            return
        # `Normalize` must be increasing, so other factors go on the diagonal of a frozen layer.
        require_memory(factor.itemsize * factor.size**2, "its diagonal matrix", "fold it first")
        self._divide(divisor)
        if len(self._held) == 1:
            self._append(Dense(np.diag(factor), frozen=True))
        else:
            self._append(Conv(np.diag(factor)[..., None, None], frozen=True))

    def _divide(self, std: NDArray[Any]) -> None:
        last = self._layers[-1:]
        if last and isinstance(last[0], Normalize) and (last[0].std == 1).all():
            self._layers[-1] = replace(last[0], std=std)
        elif (std != 1).any():
            self._append(Normalize(np.zeros_like(std), std))

    def _by_channel(self, constant: NDArray[Any]) -> NDArray[Any]:
        """One value for each channel; where that will not do, for each value of a flat example."""
        try:
            shape = np.broadcast_shapes(constant.shape, self.shape)
        except ValueError:
            shape = ()
        if shape[-len(self.shape) :] != self.shape or math.prod(shape) != math.prod(self.shape):
            raise InputError(
                f"its constant of shape {list(constant.shape)} does not fit {list(self.shape)}"
            )
        self.shape = shape
        values = np.broadcast_to(constant, shape).reshape(self._batch, self._held[0], -1)
        if (values != values[0]).any():
            raise InputError("its constant differs between the examples of a batch")
        if (values == values[..., :1]).all():
            return values[0, :, 0].copy()
        self._flatten()
        return values[0].flatten()

    def _example_shape(self) -> Shape:
        is_image = len(self.shape) == 4 and self.shape[0] == self._batch
        return self.shape[1:] if is_image else (math.prod(self.shape) // self._batch,)

    def _flatten(self) -> None:
        if len(self._held) > 1:
            self._append(Flatten())

    def _append(self, layer: Layer) -> None:
        fitted, self._held = layer.fitted(self._held)
        self._layers.append(fitted)
