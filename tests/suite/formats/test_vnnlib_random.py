"""Random and damaged properties either mean what their text says, or are refused cleanly."""

import random
from collections import Counter
from fractions import Fraction

import pytest

from ibpbench.errors import InputError
from ibpbench.suite.formats.vnnlib import parse_property
from tests.suite.formats.formulas import NUMBERS, damaged, naive_meaning, random_property

VALUES = [*map(Fraction, NUMBERS), Fraction(-7, 9), Fraction(5, 7)]


def is_counterexample(spec, x, y):
    return any(
        all(c.admits(sum(weight * y[index] for index, weight in c.terms)) for c in conjunction)
        for region in spec.regions
        if all(side.holds(value) for side, value in zip(region.box, x, strict=True))
        for conjunction in region.conjunctions
    )


def outcomes(rng, text):
    """Checks `text` at points that often lie on a boundary, and yields the truth at each."""
    try:
        spec, is_empty = parse_property(text), False
    except InputError as error:
        spec, is_empty = None, "the box is empty" in str(error)
    if spec is None and not is_empty:
        yield "refused"
        return
    meaning, ends = naive_meaning(text), [x for x in VALUES if abs(x) <= 1]
    if spec is not None:
        ends += [end for side in rng.choice(spec.regions).box for end in side[:2]]
    for _ in range(12):
        x, y = rng.choices(ends, k=10), rng.choices(VALUES, k=10)
        truth = meaning(x, y)
        assert truth == (not is_empty and is_counterexample(spec, x[: spec.inputs], y)), text
        yield truth


@pytest.mark.parametrize(("damage", "count"), [(False, 200), (True, 1000)])
def test_the_expansion_means_what_the_formula_does(damage, count):
    rng, seen = random.Random(0), Counter()
    for _ in range(count):
        text = random_property(rng)
        seen.update(outcomes(rng, damaged(rng, text) if damage else text))
    assert min(seen[True], seen[False], seen["refused"]) > 10
