"""Answering a VNN-LIB property with IBP and PGD."""

import math
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from ibpbench.backends.interface import REFERENCE, Backend
from ibpbench.backends.layers import Sigmoid
from ibpbench.backends.networks import Net, Network
from ibpbench.backends.registry import get_backend
from ibpbench.errors import InputError
from ibpbench.suite.certification.claims import Claim, Indices
from ibpbench.suite.certification.pgd import Effort, Pgd, Targets
from ibpbench.suite.certification.prover import Mask, Prover
from ibpbench.suite.certification.rounding import Floats, floats_around
from ibpbench.suite.formats.logits import Logits
from ibpbench.suite.formats.vnnlib import Property, decimal_text

PROPERTY_EFFORT = Effort(restarts=512, steps=100)  # there is only one box to spend it on


@dataclass(frozen=True)
class Answer:
    """`result` is "unsat" (safe), "sat" or "unknown". `margin` is IBP's, less its rounding error.

    With "sat" come the witness's exact `inputs`, and its `outputs` as float64 computes them.
    """

    result: str
    margin: float
    inputs: tuple[Decimal, ...] = ()
    outputs: tuple[Decimal, ...] = ()

    def __str__(self) -> str:
        """The answer as VNN-COMP's result files have it."""
        pairs = [
            f"({letter}_{index} {decimal_text(value)})"
            for letter, values in (("X", self.inputs), ("Y", self.outputs))
            for index, value in enumerate(values)
        ]
        return self.result + ("\n(" + "\n ".join(pairs) + ")" if pairs else "")


def check_property(net: Net, spec: Property, backend: Backend, effort: Effort | None) -> Answer:
    """Whether some point of the property's box satisfies one of its comparisons.

    The outputs are those of the model's file, also where its final squashing was dropped.
    """
    if isinstance(net, Logits) and not is_about_order(spec):
        net = _with_squashing(net)
    claim, case = _negation(spec, net), np.zeros(1, np.int64)
    prover = Prover(net, claim)
    lower, upper = floats_around(spec.lower)[0][None], floats_around(spec.upper)[1][None]
    margins = prover.margins(lower, upper, case)
    margin = float(margins.min())
    if margin > 0:
        return Answer("unsat", margin)

    def confirm(boxes: Indices, points: Floats) -> Mask:
        exact = np.array([_as_printed(point, spec) for point in points], object)
        return prover.refutes(exact.reshape(points.shape), case[boxes])

    centre = lower / 2 + upper / 2
    found = {0: centre[0]} if confirm(case, centre)[0] else {}
    if effort is not None and not found:
        pgd = Pgd(backend.loader.layered(net), net.outputs, claim, effort)
        found = pgd.search(Targets((lower, upper), case, margins <= 0), confirm)
    if not found:
        return Answer("unknown", margin)
    inputs = _as_printed(found[0], spec)
    reference = get_backend(REFERENCE).loader.layered(net)
    outputs = reference.outputs(np.array([inputs], float))
    values = net.squashed(outputs[0]) if isinstance(net, Logits) else outputs[0]
    return Answer("sat", margin, inputs, tuple(Decimal(repr(y)) for y in values.tolist()))


def is_about_order(spec: Property) -> bool:
    """Whether it only asks which of two outputs is greater, which no squashing changes."""
    return all(None not in (c.left, c.right) and c.constant == 0 for c in spec.comparisons)


def _with_squashing(net: Logits) -> Network:
    if net.squashing != "Sigmoid":
        raise InputError(
            f"the property compares an output with a number, but the model ends in a "
            f"{net.squashing}, after which only outputs can be compared with one another"
        )
    return Network(net.input_shape, [*net.layers, Sigmoid()])


def _as_printed(point: Floats, spec: Property) -> tuple[Decimal, ...]:
    """`point` in short decimals that lie inside the box as the file spells it."""
    sides = zip(point.tolist(), spec.lower, spec.upper, strict=True)
    return tuple(min(max(Decimal(repr(x)), lower), upper) for x, lower, upper in sides)


def _negation(spec: Property, net: Net) -> Claim:
    """The claim that none of the property's comparisons is true."""
    if not isinstance(net, Network):
        raise InputError(
            "a property compares the outputs of an ONNX model: write the two-layer network as "
            "one with `ibpbench export`, and certify that"
        )
    declared, actual = (len(spec.lower), spec.outputs), (math.prod(net.input_shape), net.outputs)
    if declared != actual:
        raise InputError(
            f"the property declares {declared[0]} inputs and {declared[1]} outputs, but the model "
            f"has {actual[0]} and {actual[1]}: check that they belong together"
        )
    lefts, rights, constants, strict = zip(*spec.comparisons, strict=True)
    ahead, behind = (
        np.array([[net.outputs if index is None else index for index in side]])
        for side in (lefts, rights)
    )
    return Claim(ahead, behind, constants, strict)
