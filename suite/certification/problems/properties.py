"""Answering a VNN-LIB property: by IBP, then by an attack, and then by the verifier's stages."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from itertools import groupby

import numpy as np

from ibpbench.backends.backend import REFERENCE, Backend
from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.networks import Net, Network
from ibpbench.backends.registry import get_backend
from ibpbench.errors import InputError
from ibpbench.suite.certification.counterexamples.goals import PropertyGoals
from ibpbench.suite.certification.counterexamples.judge import Evidence, Judge
from ibpbench.suite.certification.prover.claims import Claim
from ibpbench.suite.certification.search.driver import (
    BRIEF_SHARE,
    Driver,
    best_evidence,
    refutation,
)
from ibpbench.suite.certification.search.limits import SearchLimits
from ibpbench.suite.certification.search.pgd import Effort
from ibpbench.suite.certification.search.verifier import Outcome, VerifierBound, share_of
from ibpbench.suite.formats.logits import Logits, with_final_sigmoid
from ibpbench.suite.formats.vnnlib import Comparison, Property
from ibpbench.suite.formats.vnnlib.writer import number_text

PROPERTY_EFFORT = Effort(restarts=512, steps=100)  # there is usually one box to spend it on

_BOXES_AT_A_TIME, _BOUNDS_AT_A_TIME = 256, 2**13  # between two looks at the clock


@dataclass(frozen=True)
class Answer:
    """The answer to a property. `result` is "unsat" (safe), "sat", "unknown" or "timeout".

    `margin` is the least IBP margin of a clause, less its rounding error, or NaN if the time ran
    out first. `stage` is the last that was needed or tried. With "sat" come the witness's exact
    `inputs`, and its `outputs` as float64 computes them.
    """

    result: str
    margin: float
    stage: str
    inputs: tuple[Fraction, ...] = ()
    outputs: tuple[Decimal, ...] = ()

    def __str__(self) -> str:
        """The answer as VNN-COMP's result files have it."""
        pairs = [f"(X_{index} {number_text(x)})" for index, x in enumerate(self.inputs)]
        pairs += [f"(Y_{index} {number_text(y)})" for index, y in enumerate(self.outputs)]
        return self.result + ("\n(" + "\n ".join(pairs) + ")" if pairs else "")


def check_property(
    net: Net,
    spec: Property,
    backend: Backend,
    effort: Effort | None,
    *,
    bound: VerifierBound = "complete",
    timeout: float | None = None,
) -> Answer:
    """Whether some point of one of the property's boxes meets that box's output conditions.

    The outputs are those of the model's file, even if its final softmax or sigmoid was dropped on
    reading. An `effort` of None skips the attack. With no `timeout` the attack is made in full, the
    later stages get the bound's default time, and the result is never "timeout". The NumPy backend
    stops after the attack.
    """
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    network = _network_for(spec, net)
    question = list(_after_ibp(spec, network, deadline))
    if sum(len(goals.cases) for goals in question) < len(spec.regions):
        return Answer("timeout", math.nan, "ibp")
    margin = min(goals.margin for goals in question)
    question = [goals for goals in question if goals.open_rows.size]
    if not question:
        return Answer("unsat", margin, "ibp")
    stage = "ibp" if effort is None else "attack"
    for goals in question:
        rows, (lower, upper) = goals.open_rows, goals.outer
        goals.propose(rows, lower[rows] / 2 + upper[rows] / 2, stage)
        if best_evidence([goals]) == Evidence.CLEAR or time.monotonic() > deadline:
            break
    driver = Driver(network, backend, effort, bound)
    if bound == "ibp" or backend.loader.framework.ops is None:
        driver.attack_any(question, deadline, briefly=False)
        late = time.monotonic() > deadline
        outcome = refutation(question) or Outcome("timeout" if late else "unknown", stage)
    elif timeout is None:  # the whole attack comes first, and is not repeated
        driver.attack_any(question, deadline, briefly=False)
        until = SearchLimits.asked(bound, None).deadline()
        outcome = Driver(network, backend, None, bound).verify(question, until)
    else:
        driver.attack_any(question, share_of(deadline, BRIEF_SHARE), briefly=True)
        outcome = driver.verify(question, deadline)
    if outcome.point is not None:
        return _sat(network, margin, outcome.stage, tuple(map(Fraction, outcome.point.tolist())))
    results = {"proved": "unsat", "timeout": "unknown" if timeout is None else "timeout"}
    return Answer(results.get(outcome.result, "unknown"), margin, outcome.stage)


def _after_ibp(spec: Property, net: Network, deadline: float) -> Iterator[PropertyGoals]:
    """The boxes in blocks that share a claim. Past the `deadline`, no further block is begun."""
    size, judge = min(_BOXES_AT_A_TIME, math.ceil(_BOUNDS_AT_A_TIME / spec.inputs)), None
    for conjunctions, regions in groupby(spec.regions, key=lambda region: region.conjunctions):
        claim, boxes = Claim.denying(spec.outputs, conjunctions), [each.box for each in regions]
        judge = Judge(net, claim) if judge is None else judge.about(claim)
        for block in blocks(len(boxes), min(size, claim.block_size)):
            goals = PropertyGoals(judge, boxes[block])
            for row in goals.near_ties().tolist():
                if time.monotonic() < deadline:
                    goals.decide_ties(row)
            yield goals
            if time.monotonic() > deadline:
                return


def is_about_order(spec: Property) -> bool:
    """Whether `spec` only compares outputs with one another, as a softmax or sigmoid preserves."""
    conjunctions = (each for region in spec.regions for each in region.conjunctions)
    return all(_is_about_order(comparison) for each in conjunctions for comparison in each)


def _is_about_order(comparison: Comparison) -> bool:
    match comparison.terms:
        case [(_, first), (_, second)]:
            return first == -second and comparison.constant == 0
    return not comparison.terms


def _sat(net: Network, margin: float, stage: str, inputs: tuple[Fraction, ...]) -> Answer:
    with np.errstate(over="ignore", invalid="ignore"):
        (outputs,) = get_backend(REFERENCE).loader.layered(net).outputs(np.array([inputs], float))
        values = net.squashed(outputs) if isinstance(net, Logits) else outputs
    return Answer("sat", margin, stage, inputs, tuple(Decimal(repr(y)) for y in values.tolist()))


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
    return with_final_sigmoid(net)
