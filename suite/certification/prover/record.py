"""The steps that the prover accepted, in order, as a few flat arrays of plain numbers."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ibpbench.errors import InputError
from ibpbench.suite.certification.prover.multipliers import Multipliers

Transcript: TypeAlias = Mapping[str, NDArray[Any]]


class Kind(IntEnum):
    """The kinds of step. Saved proofs hold these numbers."""

    CROWN = 0
    NARROW = 1
    CLOSE = 2
    BEGIN_COVER = 3
    SPLIT = 4
    NARROW_PART = 5
    CLOSE_PARTS = 6
    END_COVER = 7
    COLUMNS = 8
    MULTIPLIERS = 9
    TRIM = 10
    PLANES = 11
    SHARES = 12


Step: TypeAlias = tuple[Kind, list[Any], Multipliers]

# "steps" holds each step's kind, and then the length of each of its arrays.
_STREAMS = {"steps": "<i4", "integers": "<i4", "points": "<f8", "slopes": "<f2", "betas": "<f4"}
_ARRAYS = {
    Kind.CROWN: ("integers",),  # a node, and how many blocks, or -1 for all
    Kind.NARROW: ("integers",) * 3,  # a value; its units; which ends are upper
    Kind.CLOSE: ("integers",),  # clauses
    Kind.BEGIN_COVER: ("integers",),  # a clause
    Kind.SPLIT: ("integers", "integers", "points"),  # subproblems; places; points
    Kind.NARROW_PART: ("integers",) * 3,  # a subproblem and a value; units; which ends are upper
    Kind.TRIM: ("integers",) * 4,  # a node; subproblems; units; which ends are upper
    # a subproblem and a node; units; each row's count; the places' gaps; the values
    Kind.PLANES: (*("integers",) * 4, "slopes"),
    Kind.CLOSE_PARTS: ("integers",),  # subproblems
    Kind.END_COVER: (),
    Kind.COLUMNS: ("integers",),  # the gaps between them
    Kind.MULTIPLIERS: ("betas", "slopes", "integers", "betas"),  # mix; slopes; β's gaps; β
    Kind.SHARES: ("slopes",),  # of the multipliers just before
}


class Record:
    """A list of steps. Multipliers are a step of their own, before the one that uses them."""

    def __init__(self) -> None:
        self._steps: list[tuple[Kind, list[NDArray[Any]]]] = []
        self._columns: NDArray[Any] | None = None

    def add(self, kind: Kind, *arrays: ArrayLike, given: Multipliers | None = None) -> None:
        """Note one step. One that was `given` no rows of multipliers did nothing."""
        if given is not None:
            if not len(given.mix):
                return
            if given.columns is not self._columns:
                self.add(Kind.COLUMNS, np.diff(given.columns, prepend=0))
                self._columns = given.columns
            places = np.flatnonzero(given.betas)
            betas = np.diff(places, prepend=0), given.betas.ravel()[places]
            self.add(Kind.MULTIPLIERS, given.mix, given.slopes, *betas)
            if given.shares is not None:
                self.add(Kind.SHARES, given.shares)
        pairs = zip(arrays, _ARRAYS[kind], strict=True)
        self._steps.append((kind, [np.array(x, _STREAMS[name]).ravel() for x, name in pairs]))

    def extend(self, other: "Record") -> None:
        self._steps += other._steps
        self._columns = None

    def transcript(self) -> dict[str, NDArray[Any]]:
        """All the steps, with the arrays of one type joined."""
        parts: dict[str, list[Any]] = {name: [] for name in _STREAMS}
        for kind, arrays in self._steps:
            parts["steps"].append([kind, *map(len, arrays)])
            for name, array in zip(_ARRAYS[kind], arrays, strict=True):
                parts[name].append(array)
        return {
            name: np.concatenate([np.zeros(0, dtype), *parts[name]], dtype=dtype)
            for name, dtype in _STREAMS.items()
        }


def steps_of(transcript: Transcript, width: int) -> Iterator[Step]:
    """Each step with its arrays, and any multipliers just before it, for clauses of this `width`.

    Multipliers serve one step, so that no step asks for more rows than the transcript holds.
    """
    if {name: (x.dtype.str, x.ndim) for name, x in transcript.items()} != {
        name: (dtype, 1) for name, dtype in _STREAMS.items()
    }:
        raise InputError("its arrays have the wrong names or types")
    unread, given = dict(transcript), (none := Multipliers.of_crown(0, width))
    columns = given.columns

    def take(name: str, count: int) -> NDArray[Any]:
        if not 0 <= count <= len(unread[name]):
            raise InputError(f"its {name} end too soon")
        taken, unread[name] = np.split(unread[name], [count])
        return taken.astype(np.int64) if taken.dtype.kind == "i" else taken

    while len(unread["steps"]):
        names = _ARRAYS[kind := Kind(take("steps", 1)[0])]
        arrays = list(map(take, names, take("steps", len(names))))
        if kind == Kind.COLUMNS:
            columns = np.cumsum(arrays[0])
        elif kind == Kind.MULTIPLIERS:
            mix, slopes, gaps, values = arrays
            slopes = slopes.reshape(len(mix) // width, len(columns))
            betas = np.zeros(slopes.shape, np.float32)
            betas.ravel()[np.cumsum(gaps)] = values
            given = Multipliers(columns, mix.reshape(-1, width), slopes, betas)
        elif kind == Kind.SHARES:
            given = given._replace(shares=arrays[0].reshape(given.slopes.shape))
        else:
            yield kind, arrays, given
            given = none
