"""The geometry of the sliding windows that convolutions and pooling layers read."""

from typing import Any, NamedTuple, TypeAlias

from ibpbench.checks import whole_number
from ibpbench.errors import InputError

Shape: TypeAlias = tuple[int, ...]
Borders: TypeAlias = tuple[tuple[int, int], ...]  # (before, after) for each axis


class Window(NamedTuple):
    """A window that slides along one or two axes. Each field has an entry for each axis."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    padding: Borders

    @property
    def reach(self) -> Shape:
        """The length from the window's first value to its last."""
        return tuple((k - 1) * gap + 1 for k, gap in zip(self.kernel, self.dilation, strict=True))

    def positions(self, sides: Shape) -> Shape:
        """How many times it fits along each of `sides`, once they are padded."""
        axes = zip(sides, self.padding, self.reach, self.stride, strict=True)
        positions = tuple((side + sum(pads) - size) // step + 1 for side, pads, size, step in axes)
        if min(positions) < 1:
            raise InputError(f"its {self.reach} window does not fit in an image of {sides}")
        return positions

    def overhanging(self, sides: Shape) -> "Window":
        """The same, padded further so that a last window may hang over the end of each axis.

        This is `ceil_mode`. As in PyTorch and ONNX, no window may start after the last value.
        """
        padding = []
        for side, (before, after), size, step in zip(
            sides, self.padding, self.reach, self.stride, strict=True
        ):
            length = before + side + after
            last_start = -((size - length) // step) * step
            overhang = last_start + size - length if 0 <= last_start < before + side else 0
            padding.append((before, after + overhang))
        return self._replace(padding=tuple(padding))


def spatial_sides(shape: Shape) -> Shape:
    """The axes of an example of `shape` that a window can slide along."""
    if len(shape) == 1:
        raise InputError(
            "it takes an image (channels, height, width) or a sequence (channels, length), "
            f"but is given {shape}"
        )
    return shape[1:]


def per_axis(name: str, value: Any, axes: int) -> Shape:
    """One positive number for each of `axes`, from one for all or from one for each."""
    return tuple(whole_number(name, entry) for entry in _entries(name, value, axes))


def tidy_padding(value: Any, axes: int) -> tuple[Any, ...]:
    """For each axis one number, or (before, after) where the two differ."""
    pairs = [_entries("padding", entry, 2) for entry in _entries("padding", value, axes)]
    checked = [tuple(whole_number("padding", end, minimum=0) for end in pair) for pair in pairs]
    return tuple(pair[0] if pair[0] == pair[1] else pair for pair in checked)


def borders(padding: tuple[Any, ...]) -> Borders:
    """What `tidy_padding` gave, as (before, after) for every axis."""
    return tuple(entry if isinstance(entry, tuple) else (entry, entry) for entry in padding)


def _entries(name: str, value: Any, count: int) -> tuple[Any, ...]:
    entries = tuple(value) if isinstance(value, tuple | list) else (value,) * count
    if len(entries) != count:
        wanted = "one number or two" if count == 2 else "one number, for the one axis"
        raise InputError(f"{name} must be {wanted}, not {value!r}")
    return entries
