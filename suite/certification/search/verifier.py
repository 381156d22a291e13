"""The stages after IBP and the attack: CROWN, α-CROWN, and branch and bound.

Each is stronger and slower than the one before, and takes only the clauses that are left unproved.
They only search: a clause is proved when `Proof` says so.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np

from ibpbench.backends.backend import Backend
from ibpbench.backends.layered.linear_bounder import Ascent
from ibpbench.backends.machine.memory import blocks
from ibpbench.backends.network.networks import Net
from ibpbench.suite.certification.prover.claims import Indices
from ibpbench.suite.certification.prover.cover import Cover, Proof
from ibpbench.suite.certification.prover.rounding import Floats
from ibpbench.suite.certification.search.branching import Branching, ConfirmAny
from ibpbench.suite.certification.search.relaxation import OutOfTimeError, Relaxation, require_time

# A user's choice of how far to go. The bounds that training can use are `propagation.Bound`.
VerifierBound: TypeAlias = Literal["ibp", "crown", "alpha-crown", "complete"]
VERIFIER_BOUNDS: tuple[VerifierBound, ...] = get_args(VerifierBound)
Result: TypeAlias = Literal["proved", "real only", "refuted", "unknown", "timeout"]
STAGES = ("ibp", "attack", "crown", "alpha-crown", "branching")

ALPHA_RATES = np.geomspace(0.5, 0.05, 20).tolist()
_NARROWING_RATES = np.geomspace(0.5, 0.1, 10).tolist()
_NARROWING_SHARE = 1 / 3  # the most of the remaining time for α-CROWN's intermediate bounds


class Outcome(NamedTuple):
    """The result for one box, with the `stage` that decided it or else was tried last.

    "refuted" comes with the counterexample, `point` (d,). "real only" is proved over the reals,
    where a proof for the network as it is run was asked for.
    """

    result: Result
    stage: str
    point: Floats | None = None


class Verifier:
    """Works on proofs about `net`, one box at a time. The `backend` only searches."""

    def __init__(self, net: Net, backend: Backend, *, as_run: bool = False) -> None:
        self._relaxation = Relaxation(net, backend, as_run=as_run)
        self.steps = self._relaxation.steps

    @np.errstate(all="ignore")  # the search may overflow, and the prover discards such bounds
    def decide(
        self,
        proof: Proof,
        confirm: ConfirmAny,
        attack: Callable[[Indices], Floats | None],
        *,
        bound: VerifierBound,
        deadline: float,
    ) -> Outcome:
        """Add to `proof` by the stages up to `bound`, until a `deadline` of `time.monotonic()`.

        `confirm` checks the candidate counterexamples of branch and bound. `attack` takes the
        clauses that the first bounds leave open, and returns a confirmed counterexample or None.
        """
        stage = "crown"
        try:
            if not proof.has_crown_bounds:
                self._relaxation.narrow_all(proof.root, (), deadline)
                self._bound(proof, (), deadline)
                proof.has_crown_bounds = True
            if proof.clauses.size and bound != "crown":
                stage = "alpha-crown"
                self._bound(proof, ALPHA_RATES, deadline)
            if proof.real_clauses.size and (point := attack(proof.real_clauses)) is not None:
                return Outcome("refuted", "attack", point)
            if proof.clauses.size and bound != "crown":
                with suppress(OutOfTimeError):
                    self._relaxation.narrow_all(
                        proof.root, _NARROWING_RATES, share_of(deadline, _NARROWING_SHARE)
                    )
                self._bound(proof, ALPHA_RATES, deadline)
            if proof.clauses.size and bound == "complete":
                stage = "branching"
                point = Branching(self._relaxation, proof).search(confirm, deadline)
                if point is not None:
                    return Outcome("refuted", stage, point)
        except OutOfTimeError:
            return Outcome("timeout" if proof.real_clauses.size else "real only", stage)
        if proof.real_clauses.size:
            return Outcome("unknown", stage)
        return Outcome("real only" if proof.clauses.size or proof.has_conceded else "proved", stage)

    def _bound(self, proof: Proof, rates: Sequence[float], deadline: float) -> None:
        """Try to prove each open clause by one bound on the whole box."""
        relaxation = self._relaxation
        values = 0, *(node.sources[0] for node in relaxation.linear.nonlinear)
        columns = dict.fromkeys(values, np.zeros(0, np.int64))
        cover = Cover(proof, columns)
        for block in blocks(len(proof.clauses), relaxation.linear.boxes_at_a_time):
            require_time(deadline)
            relaxation.close(cover, cover.batch(range(block.start, block.stop)), Ascent(rates))
        proof.accept(cover)


def share_of(deadline: float, share: float) -> float:
    """The time by which this `share` of what is left until `deadline` will have passed."""
    now = time.monotonic()
    return now + share * (deadline - now)
