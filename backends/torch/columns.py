"""Taking some neurons out of tiles on the CPU, and putting them back."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ibpbench.backends.two_layer.moved import Moved, by_tile


class Columns:
    """The k `moved` columns of equal and contiguous `tiles`, each (panels, d, columns).

    Each tile is viewed as d rows that run on through its later panels, so that one `gather` reaches
    them all. That is several times as fast as indexing by panel and column.
    """

    def __init__(self, tiles: Sequence[Tensor], moved: Moved) -> None:
        panels, rows, columns = tiles[0].shape
        panel, column = np.divmod(moved, columns)
        places = torch.from_numpy(panel % panels * rows * columns + column).expand(rows, -1)
        shape = rows, (panels - 1) * rows * columns + columns
        spans = by_tile(moved, len(tiles), panels * columns)
        self._parts = [
            (tile.as_strided(shape, (columns, 1)), places[:, span], span)
            for tile, span in zip(tiles, spans, strict=True)
        ]
        self._panel, self._column, self._shape = panel, column, places.shape

    def weights(self) -> Tensor:
        """(1, d, k): a copy of the columns, as one panel."""
        weights = self._parts[0][0].new_empty(self._shape)
        for view, places, span in self._parts:
            torch.gather(view, 1, places, out=weights[:, span])
        return weights[None]

    def write(self, weights: Tensor) -> None:
        """Put `weights` (1, d, k) in their places."""
        for view, places, span in self._parts:
            view.scatter_(1, places, weights[0, :, span])

    def of(self, arrays: Sequence[Tensor]) -> Tensor:
        """(1, rows, k): the same columns of `arrays`, which has a small array for each tile."""
        taken = torch.cat(list(arrays)).numpy()[self._panel, :, self._column]
        return torch.from_numpy(taken.T[None].copy())
