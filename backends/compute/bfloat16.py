"""Mixed precision: products in bfloat16, and everything else as it was.

Only the operands and the result of a product are rounded. A box enters a product as its centre and
its radius, each rounded relative to its own size, and its ends are formed afterwards in float32. So
a radius survives even if it is far below its centre's rounding error. In a fused step the float32
values between two products stay in registers, and only bfloat16 goes through memory.
"""

from dataclasses import dataclass, replace
from typing import Any

from ibpbench.backends.compute.ops import Ops
from ibpbench.backends.network.layers import Array, Conv
from ibpbench.backends.network.windows import Shape


def with_bfloat16_products(ops: Ops) -> Ops:
    """`ops`, whose products and convolutions take and give float32, but work in bfloat16."""
    mixed: Any = _Mixed(ops)
    return mixed


@dataclass(frozen=True)
class _Mixed:
    ops: Ops

    def __getattr__(self, name: str) -> Any:
        return getattr(self.ops, name)

    def product(self, left: Array, right: Array) -> Array:
        ops = self.ops
        return ops.cast(ops.product(ops.bfloat16(left), ops.bfloat16(right)), left)

    def convolve(self, images: Array, layer: Conv) -> Array:
        ops = self.ops
        sums = ops.cast(ops.convolve(ops.bfloat16(images), self._rounded(layer)), images)
        return sums if layer.bias is None else sums + layer.bias[None, None, None]

    def convolve_transposed(self, images: Array, layer: Conv, sides: Shape) -> Array:
        ops = self.ops
        sums = ops.convolve_transposed(ops.bfloat16(images), self._rounded(layer), sides)
        return ops.cast(sums, images)

    def _rounded(self, layer: Conv) -> Conv:
        return replace(layer, weight=self.ops.bfloat16(layer.weight), bias=None)
