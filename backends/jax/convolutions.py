"""Convolutions, in the forms that XLA computes and differentiates quickest."""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from ibpbench.backends.network.layers import Conv
from ibpbench.backends.network.windows import Shape, Window

_LARGE = 2**28  # multiplications, from which quicker derivatives are worth compiling
_PARTS = 16  # of a batch


def convolve(images: Array, layer: Conv) -> Array:
    window, weight = layer.window(images.shape[1:3]), layer.weight
    work = math.prod(images.shape[:3]) * weight.size // math.prod(window.stride)
    if images.shape[3] == 1:
        sums = _of_one_channel(images, weight, window)
    elif work >= _LARGE and layer.groups == 1 and _is_on_the_cpu():
        sums = _with_quick_derivatives(images, weight, window)
    else:
        sums = _plain(images, weight, window, layer.groups)
    return sums if layer.bias is None else sums + layer.bias[None, None, None]


def _is_on_the_cpu() -> bool:
    """Whether the device that the runtime's scope has chosen is the CPU."""
    return getattr(jax.config.values["jax_default_device"], "platform", None) == "cpu"


def _plain(images: Array, weight: Array, window: Window, groups: int = 1) -> Array:
    return lax.conv_general_dilated(
        images,
        weight,
        window.stride,
        window.padding,
        rhs_dilation=window.dilation,
        dimension_numbers=("NHWC", "OIHW", "NHWC"),
        feature_group_count=groups,
    )


def _of_one_channel(images: Array, weight: Array, window: Window) -> Array:
    """A product with the unfolded windows, which is several times as fast on the CPU."""
    windows = jnp.pad(images, ((0, 0), *window.padding, (0, 0)))
    for axis, size, step, gap in zip((1, 2), *window[:3], strict=True):
        starts = windows.shape[axis] - (size - 1) * gap
        offsets = range(0, size * gap, gap)
        shifted = [lax.slice_in_dim(windows, k, k + starts, step, axis) for k in offsets]
        windows = jnp.concatenate(shifted, axis=-1)
    sums = windows.reshape(-1, windows.shape[-1]) @ weight.T.reshape(-1, len(weight))
    return sums.reshape(*windows.shape[:-1], -1)


@partial(jax.custom_jvp, nondiff_argnums=[2])
def _with_quick_derivatives(images: Array, weight: Array, window: Window) -> Array:
    return _plain(images, weight, window)


def _without_stride(images: Array, weight: Array, window: Window, sides: Shape) -> Array:
    """The sums, with these `sides`, at stride 1 over blocks of pixels. XLA transposes that well."""
    if window.stride == (1, 1) or window.dilation != (1, 1):
        return _plain(images, weight, window)
    (down, across), (height, width) = window.stride, sides
    rows, columns = (-(-size // step) for size, step in zip(*window[:2], strict=True))

    def in_blocks(x: Array, tall: int, wide: int, top: int = 0, left: int = 0) -> Array:
        bottom, right = tall * down - top - x.shape[1], wide * across - left - x.shape[2]
        x = lax.pad(x, x.dtype.type(0), [(0, 0, 0), (top, bottom, 0), (left, right, 0), (0, 0, 0)])
        blocks = x.reshape(len(x), tall, down, wide, -1).swapaxes(2, 3)
        return blocks.reshape(len(x), tall, wide, -1)

    (top, _), (left, _) = window.padding
    blocks = in_blocks(images, height + rows - 1, width + columns - 1, top, left)
    kernel = in_blocks(weight.transpose(0, 2, 3, 1), rows, columns).transpose(0, 3, 1, 2)
    return _plain(blocks, kernel, window._replace(stride=(1, 1), padding=((0, 0), (0, 0))))


@partial(_with_quick_derivatives.defjvp, symbolic_zeros=True)
def _derivative(window: Window, given: tuple[Array, Array], tangents: Any) -> tuple[Array, Array]:
    (images, weight), sums = given, _with_quick_derivatives(*given, window)
    terms = []
    if not isinstance(tangents[0], SymbolicZero):
        terms.append(_without_stride(tangents[0], weight, window, sums.shape[1:3]))
    if not isinstance(tangents[1], SymbolicZero):
        # In the transpose the gradient of the sums is one kernel, which must fit the cache.
        parts = jnp.array_split(images, min(_PARTS, len(images)))
        terms.append(jnp.concatenate([_plain(part, tangents[1], window) for part in parts]))
    return sums, sum(terms[1:], terms[0])
