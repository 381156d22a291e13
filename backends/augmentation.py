"""Random crops and flips of a batch of images, on the device."""

from dataclasses import dataclass

from ibpbench.backends.layers import Array, Shape
from ibpbench.backends.noise import uniform
from ibpbench.backends.ops import Ops

_STREAM = 0  # an objective's noise takes the streams after this one


@dataclass(frozen=True)
class Augmentation:
    """For images of `shape` (channels, height, width).

    Each image is padded by `crop` copies of its edge, and a piece of its own size is cut from that
    at random. With `flip`, half of the images are then mirrored from left to right.
    """

    shape: Shape
    crop: int = 0
    flip: bool = False

    def __call__(self, ops: Ops, x: Array, key: Array) -> Array:
        """The batch `x`, flat or not, as the step with this `key` sees it."""
        count, (channels, height, width) = len(x), self.shape
        rows, columns = ops.arange(height, x)[None], ops.arange(width, x)[None]
        down, across, mirror = uniform(ops, key, _STREAM, (3, count, 1))
        if self.flip:
            columns = ops.where(mirror < 0.5, width - 1 - columns, columns)
        rows = (rows + self._shift(ops, down, rows)).clip(0, height - 1)
        columns = (columns + self._shift(ops, across, columns)).clip(0, width - 1)
        planes = ops.arange(count * channels, x).reshape(count, channels, 1, 1)
        images = x.reshape(count * channels, height, width)
        return images[planes, rows[:, None, :, None], columns[:, None, None]].reshape(x.shape)

    def _shift(self, ops: Ops, draw: Array, like: Array) -> Array:
        """Whole numbers from -crop to crop. Integer arithmetic makes them the same in any dtype."""
        return ops.cast(draw * 2**24, like) % (2 * self.crop + 1) - self.crop
