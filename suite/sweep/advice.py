"""Warnings of a sweep's settings that are allowed, but are unlikely to do what was meant."""

from collections import Counter
from collections.abc import Iterator

from ibpbench.suite.sweep.spec import RunSpec
from ibpbench.suite.training.advice import doubts
from ibpbench.suite.training.recipe import Recipe


def advice(specs: list[RunSpec]) -> Iterator[str]:
    """A line for each thing that is doubtful about some of `specs`."""
    counts: Counter[str] = Counter()
    for spec in specs:
        if isinstance(spec.recipe, Recipe):
            counts.update(doubts(spec.recipe, two_layer=spec.architecture.is_two_layer))
    for doubt, count in counts.items():
        yield f"in {count} of {len(specs)} runs, {doubt}"
