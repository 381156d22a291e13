"""Answering a VNN-LIB property with IBP and PGD."""

import math
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction

import numpy as np

from ibpbench.backends.interface import REFERENCE, Backend
from ibpbench.backends.layers import Sigmoid
from ibpbench.backends.networks import Net, Network
from ibpbench.backends.registry import get_backend
from ibpbench.errors import InputError
from ibpbench.suite.certification.goals import Goal, goals_of
from ibpbench.suite.certification.pgd import Effort, Pgd
from ibpbench.suite.formats.logits import Logits
from ibpbench.suite.formats.vnnlib import Comparison, Property
from ibpbench.suite.formats.vnnlib.writer import number_text

PROPERTY_EFFORT = Effort(restarts=512, steps=100)  # there is usually one box to spend it on


@dataclass(frozen=True)
class Answer:
    """`result` is "unsat" (safe), "sat" or "unknown". `margin` is IBP's, less its rounding error.

    With "sat" come the witness's exact `inputs`, and its `outputs` as float64 computes them.
    """

    result: str
    margin: float
    inputs: tuple[Fraction, ...] = ()
    outputs: tuple[Decimal, ...] = ()

    def __str__(self) -> str:
        """The answer as VNN-COMP's result files have it."""
        pairs = [f"(X_{index} {number_text(x)})" for index, x in enumerate(self.inputs)]
        pairs += [f"(Y_{index} {number_text(y)})" for index, y in enumerate(self.outputs)]
        return self.result + ("\n(" + "\n ".join(pairs) + ")" if pairs else "")


def check_property(net: Net, spec: Property, backend: Backend, effort: Effort | None) -> Answer:
    """Whether some point of one of the property's boxes meets that box's output conditions.

    The outputs are those of the model's file, also where its final squashing was dropped.
    """
    network = _network_for(spec, net)
    goals = goals_of(spec, network)
    margin = min(goal.margin for goal in goals)
    goals = [goal for goal in goals if goal.unproved.any()]
    for goal in goals:
        if goal.is_refuted_at(goal.centre):
            return _sat(network, margin, goal.witness(goal.centre))
    if goals and effort is not None and (witness := _attack(network, goals, backend, effort)):
        return _sat(network, margin, witness)
    return Answer("unknown" if goals else "unsat", margin)


def is_about_order(spec: Property) -> bool:
    """Whether it only asks which of two outputs is greater, which no squashing changes."""
    conjunctions = (each for region in spec.regions for each in region.conjunctions)
    return all(_is_about_order(comparison) for each in conjunctions for comparison in each)


def _is_about_order(comparison: Comparison) -> bool:
    match comparison.terms:
        case [(_, first), (_, second)]:
            return first == -second and comparison.constant == 0
    return not comparison.terms


def _attack(
    net: Network, goals: list[Goal], backend: Backend, effort: Effort
) -> tuple[Fraction, ...] | None:
    model = backend.loader.layered(net)
    for goal in goals:
        if found := Pgd(model, goal.prover.claim, effort).search(goal.targets, goal.confirm):
            return goal.witness(found[0])
    return None


def _sat(net: Network, margin: float, inputs: tuple[Fraction, ...]) -> Answer:
    with np.errstate(over="ignore", invalid="ignore"):
        (outputs,) = get_backend(REFERENCE).loader.layered(net).outputs(np.array([inputs], float))
        values = net.squashed(outputs) if isinstance(net, Logits) else outputs
    return Answer("sat", margin, inputs, tuple(Decimal(repr(y)) for y in values.tolist()))


def _network_for(spec: Property, net: Net) -> Network:
    """The network whose outputs the property's comparisons are to be made on."""
    if not isinstance(net, Network):
        raise InputError(
            "a property compares the outputs of an ONNX model: write the two-layer network as "
            "one with `ibpbench export`, and certify that"
        )
    declared, actual = (spec.inputs, spec.outputs), (math.prod(net.input_shape), net.outputs)
    if declared != actual:
        raise InputError(
            f"the property declares {declared[0]} inputs and {declared[1]} outputs, but the model "
            f"has {actual[0]} and {actual[1]}: check that they belong together"
        )
    if not isinstance(net, Logits) or is_about_order(spec):
        return net
    if net.squashing != "Sigmoid":
        raise InputError(
            f"the property compares an output with a number or a sum, but the model ends in a "
            f"{net.squashing}, after which only outputs can be compared with one another"
        )
    return Network(net.input_shape, [*net.layers, Sigmoid()])
