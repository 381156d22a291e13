"""Random crops and flips of a batch of images, on the device."""

from dataclasses import dataclass

from ibpbench.backends.compute.noise import uniform
from ibpbench.backends.compute.ops import Ops
from ibpbench.backends.network.layers import Array, Shape

_STREAM = 0  # an objective's noise takes the streams after this one


@dataclass(frozen=True)
class Augmentation:
    """Random crops and flips for images of `shape` (channels, height, width).

    Each side of an image is padded with `crop` copies of its edge pixels, and an image of the
    original size is cut from that at random. With `flip`, each image is also mirrored from left to
    right with probability 1/2.
    """

    shape: Shape
    crop: int = 0
    flip: bool = False

    def __call__(self, ops: Ops, x: Array, key: Array) -> Array:
        """Augment the batch `x`, flat or not, with the random numbers of the step's `key`."""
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
        """Turn uniform draws into shifts from -crop to crop, in integers so that dtypes agree."""
        return ops.cast(draw * 2**24, like) % (2 * self.crop + 1) - self.crop
