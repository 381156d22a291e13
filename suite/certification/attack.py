"""A classifier with its examples, and the attack that bounds its robust error from below."""

import copy
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from ibpbench.backends.inputs import Clip, check_clip, check_examples, check_labels
from ibpbench.backends.interface import REFERENCE, Backend, check_backend
from ibpbench.backends.layered import LayeredBounder
from ibpbench.backends.memory import require_memory
from ibpbench.backends.networks import Net
from ibpbench.backends.registry import get_backend
from ibpbench.checks import non_negative
from ibpbench.datasets.dataset import Dataset
from ibpbench.suite.certification.claims import Claim, Indices
from ibpbench.suite.certification.judge import Judge
from ibpbench.suite.certification.pgd import Effort, Pgd, Targets
from ibpbench.suite.certification.prover import Mask, Prover
from ibpbench.suite.certification.rounding import Floats, inner_box, outer_box
from ibpbench.suite.evaluation import check_data, labels_for


class RobustnessProblem:
    """A classifier `net`, its checked examples `x` (n, d), and each one's true class, `classes`."""

    def __init__(self, net: Net, data: Dataset, clip: Clip, backend: Backend) -> None:
        check_data(net, data)
        check_backend(backend)
        self.x = check_examples(net, data.x, data.name)
        self.net, self.clip, self.backend = net, check_clip(clip, self.x), backend
        task = f"comparing {net.outputs:,} classes for {len(data):,} examples"
        require_memory(net.outputs * (256 + 12 * len(data)), task, "take fewer of either")
        self.claim = Claim.of_classifier(net.outputs)
        self.classes = check_labels(net, labels_for(net, data), len(data))

    @cached_property
    def judge(self) -> Judge:
        """What confirms every misclassification and counterexample."""
        return Judge(self.net, self.claim)

    @property
    def prover(self) -> Prover:
        """What proves every certificate."""
        return self.judge.prover

    @cached_property
    def model(self) -> LayeredBounder:
        """The network on the backend's device, for searches."""
        return self.backend.loader.layered(self.net)

    def detach(self) -> None:
        """Copy the weights, which the caller may change, and drop what was built on them."""
        self.__dict__ = self._without_tools()
        self.net = copy.deepcopy(self.net)

    def __getstate__(self) -> dict[str, Any]:
        # The backend only searches, and it may be missing where the pickle is opened.
        return self._without_tools() | {"backend": REFERENCE}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = state | {"backend": get_backend(state["backend"])}

    def _without_tools(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if name not in ("judge", "model")}

    def misclassified(self, suspects: Mask) -> Mask:
        """(n,): those of `suspects` (n,) whose class does not beat every other."""
        wrong = suspects.copy()
        if suspects.any():
            wrong[suspects] = self.judge.fails(self.x[suspects], self.classes[suspects])
        return wrong

    def counterexamples(
        self,
        eps: float,
        unproved: Mask,
        effort: Effort,
        *,
        progress: bool = False,
        on_found: Callable[[int, Floats], None] = lambda *_: None,
    ) -> dict[int, Floats]:
        """Run PGD in the ε-boxes, and return each confirmed point (d,) by its example's index.

        It aims at the rival classes that `unproved` (n, rivals) marks. `on_found` is called with
        each index and point as soon as the point is confirmed.
        """
        rows = np.flatnonzero(unproved.any(axis=1))
        if eps == 0 or not rows.size:
            return {}
        classes = self.classes[rows]

        def confirm(boxes: Indices, points: Floats) -> Mask:
            refuted = self.judge.evidence(points, classes[boxes]) > 0
            for row, point in zip(rows[boxes[refuted]].tolist(), points[refuted], strict=True):
                on_found(row, point)
            return refuted

        targets = Targets(inner_box(self.x[rows], eps, self.clip), classes, unproved[rows])
        pgd = Pgd(self.model, self.claim, effort)
        found = pgd.search(targets, confirm, progress=progress)
        return {int(rows[box]): point for box, point in found.items()}


def attack_error(
    net: Net, data: Dataset, *, eps: float, clip: Clip = None, backend: Backend, seed: int = 0
) -> float:
    """The share of examples that are misclassified, or have a confirmed counterexample."""
    eps, problem = non_negative("eps", eps), RobustnessProblem(net, data, clip, backend)
    unproved = ~(problem.prover.margins(*outer_box(problem.x, eps, clip), problem.classes) > 0)
    wrong = problem.misclassified(np.asarray(unproved.any(axis=1)))
    found = problem.counterexamples(eps, unproved & ~wrong[:, None], Effort(seed=seed))
    return (int(wrong.sum()) + len(found)) / len(data)
