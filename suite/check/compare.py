"""Running each operation on each backend, and judging the differences."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ibpbench.backends.backend import REFERENCE, Backend
from ibpbench.backends.execution.guard import FallbackWarning
from ibpbench.backends.precision import probe_precision
from ibpbench.backends.registry import BACKENDS, get_backend
from ibpbench.errors import error_line
from ibpbench.suite.check.operations import Operation
from ibpbench.suite.check.tolerances import TOLERANCES, WIDEST_IN_FLOAT32, Expected
from ibpbench.suite.progress import say
from ibpbench.suite.render.table import Table

FRAMEWORKS = [name for name in BACKENDS if name != REFERENCE]


@dataclass(frozen=True)
class Finding:
    """One operation on one backend.

    `first_bad_step` counts a trajectory's steps from 1. If either side of the comparison `raised`
    an exception, the error is infinite.
    """

    operation: Operation
    backend: Backend
    error: float
    tolerance: float
    first_bad_step: int | None = None
    raised: str | None = None

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def verdict(self) -> str:
        if self.raised:
            return f"RAISED {self.raised}"
        if self.first_bad_step:
            return f"MISMATCH from step {self.first_bad_step}"
        if self.error > self.tolerance == WIDEST_IN_FLOAT32:
            return "MISMATCH, where the reference needs float64 too"
        return "ok" if self.passed else "MISMATCH"

    def __str__(self) -> str:
        return (
            f"{self.backend.name:<5} {self.backend.dtype}  {self.operation!s:<42}  error "
            f"{self.error:.1e} of {self.tolerance:.0e} against {_oracle_name(self)}: {self.verdict}"
        )


@dataclass(frozen=True, repr=False)
class CrossCheck:
    """What `check` found: each comparison, and any `faults` in the precision of products."""

    findings: list[Finding]
    faults: list[str]

    @property
    def passed(self) -> bool:
        return not self.faults and all(finding.passed for finding in self.findings)

    def __repr__(self) -> str:
        probed = self.faults or ["Probed: every product has the full precision of its dtype."]
        agreeing = f"{_agreeing(self.findings)} comparisons agree."
        return "\n".join([*probed, agreeing, "", str(worst_table(self.findings))])


def cross_check(
    operations: Sequence[Operation],
    backends: Sequence[Backend],
    on_finding: Callable[[Finding], None] = lambda _: None,
) -> CrossCheck:
    """Make each comparison, and tell `on_finding` at once, lest an interruption lose the result."""
    result = CrossCheck([], list(filter(None, map(precision_fault, backends))))
    for number, operation in enumerate(operations, 1):
        result.findings.extend(latest := compare(operation, backends))
        for finding in latest:
            on_finding(finding)
        say(f"[{number}/{len(operations)}] {operation}: {_agreeing(latest)} agree")
    return result


def backends_to_check(names: Sequence[str], device: str) -> list[Backend]:
    """Each named backend, in each of its dtypes."""
    defaults = [get_backend(name, device) for name in names]
    return [get_backend(b.name, device, dtype) for b in defaults for dtype in BACKENDS[b.name]]


def compare(operation: Operation, backends: Sequence[Backend]) -> list[Finding]:
    """`operation` on each of `backends` whose dtype has a tolerance for it. It never raises."""
    checked = [b for b in backends if (operation.kind, b.dtype) in TOLERANCES]
    # A GPU's plain path would give the right numbers in place of the fast one.
    with warnings.catch_warnings(action="error", category=FallbackWarning):
        if operation.peer:
            return [f for b in checked for f in _compare(operation, _peer(b), [b])]
        return _compare(operation, REFERENCE, checked) if checked else []


def precision_fault(backend: Backend) -> str | None:
    """A sentence, unless the backend's products are found to keep all the bits of its dtype."""
    try:
        found = probe_precision(backend)
    except Exception as error:
        return f"{backend.name} cannot multiply {backend.dtype}: {error_line(error)}"
    if found == backend.dtype:
        return None
    return f"{backend.name} multiplies {backend.dtype} in {found}."


def worst_table(findings: Sequence[Finding]) -> Table:
    """For each backend and dtype, the finding whose error is the largest share of its tolerance."""
    ascending = sorted(findings, key=lambda f: f.error / f.tolerance)
    worst = {(f.backend.name, f.backend.dtype): f for f in ascending}
    rows = [
        [*place, str(f.operation), f"{f.error:.1e}", f"{f.tolerance:.0e}", f.verdict]
        for place, f in sorted(worst.items())
    ]
    title = (
        "The worst error for each backend and dtype, as measured against its tolerance. An error "
        "is the largest difference, over the largest magnitude of the expected result."
    )
    return Table(["backend", "dtype", "comparison", "error", "tolerance", "result"], rows, title)


def _compare(operation: Operation, oracle: str, backends: Sequence[Backend]) -> list[Finding]:
    expect = operation.expected or operation.compute
    expected = _Results(lambda: expect(get_backend(oracle, "cpu", "float64")))
    found = [_Results(partial(operation.compute, backend)) for backend in backends]
    # In lockstep, so that no trajectory is ever held whole.
    errors: list[list[tuple[float, float]]] = [[] for _ in backends]
    for result in expected.steps:
        wanted = result if isinstance(result, Expected) else Expected(result)
        for backend, results, by_step in zip(backends, found, errors, strict=True):
            given = next(results.steps, math.nan)
            by_step.append(wanted.judge(given, operation.kind, backend.dtype))
    findings = []
    for backend, results, by_step in zip(backends, found, errors, strict=True):
        raised = results.raised or (expected.raised and f"by {oracle}: {expected.raised}")
        bad = [step for step, (error, tolerance) in enumerate(by_step, 1) if error > tolerance]
        step = bad[0] if bad and len(by_step) > 1 else None
        worst = (math.inf, TOLERANCES[operation.kind, backend.dtype]) if raised else max(by_step)
        findings.append(Finding(operation, backend, *worst, step, raised))
    return findings


class _Results:
    """What `compute` gives, as `steps`. An exception ends them, and is described in `raised`."""

    def __init__(self, compute: Callable[[], Any]) -> None:
        self.raised: str | None = None
        self.steps = self._steps(compute)

    def _steps(self, compute: Callable[[], Any]) -> Iterator[Any]:
        try:
            result = compute()
            yield from result if isinstance(result, Iterator) else [result]
        except Exception as error:  # compilers and drivers have no class of error in common
            self.raised = error_line(error)


def _peer(backend: Backend) -> str:
    """The name of another framework."""
    return next(name for name in FRAMEWORKS if name != backend.name)


def _agreeing(findings: Sequence[Finding]) -> str:
    return f"{sum(finding.passed for finding in findings)} of {len(findings)}"


def _oracle_name(finding: Finding) -> str:
    if finding.operation.peer:
        return _peer(finding.backend)
    return "differences" if finding.operation.kind == "objective" else REFERENCE
