"""Answering properties by VNN-COMP's rules: one alone, or every instance of a list."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple

from ibpbench.backends.backend import Backend
from ibpbench.backends.network.networks import Net
from ibpbench.errors import error_line
from ibpbench.suite.certification.problems.journal import open_journal
from ibpbench.suite.certification.problems.properties import Answer, check_property
from ibpbench.suite.certification.search.limits import SearchLimits
from ibpbench.suite.certification.search.pgd import Effort
from ibpbench.suite.certification.search.relaxation import OutOfTimeError, require_time
from ibpbench.suite.certification.search.verifier import VerifierBound
from ibpbench.suite.files import file_digest, require_file
from ibpbench.suite.formats.instance_list import Instance
from ibpbench.suite.formats.logits import Logits
from ibpbench.suite.formats.models import read_model
from ibpbench.suite.formats.native import network_digest
from ibpbench.suite.formats.packed import read_unpacked, stored_file
from ibpbench.suite.formats.vnnlib import Property, read_property
from ibpbench.suite.progress import Tally, say

RESULTS = ("unsat", "sat", "unknown", "timeout", "error")


@dataclass(frozen=True)
class Solver:
    """Answers properties with the same settings. Its `timeout` overrides an instance's own."""

    backend: Backend
    effort: Effort | None
    bound: VerifierBound
    timeout: float | None

    def __post_init__(self) -> None:
        self.limits()  # refuses a wrong bound or limit

    def limits(self, own: float | None = None) -> SearchLimits:
        """The bound and time limit for a property. `own` is its instance's limit, if it has one."""
        return SearchLimits.asked(self.bound, own if self.timeout is None else self.timeout)

    def answer(
        self, net: Net, path: Path, own: float | None = None
    ) -> tuple[Property | None, Answer]:
        """Read the property in `path` and answer it. The reading counts towards the time limit.

        If the default limit runs out the answer is "unknown", and if a given one does, "timeout".
        There is no property if that happens during the reading.
        """
        is_limited = self.timeout is not None or own is not None
        deadline = self.limits(own).deadline()
        keep_time = partial(require_time, deadline if is_limited else math.inf)
        try:
            spec = read_unpacked(path, partial(read_property, keep_time=keep_time))
        except OutOfTimeError:
            return None, Answer("timeout", math.nan, "ibp")
        left = max(0.0, deadline - time.monotonic()) if is_limited else None
        return spec, check_property(
            net, spec, self.backend, self.effort, bound=self.bound, timeout=left
        )


class Result(NamedTuple):
    """How an instance ended: one of `RESULTS`, and the `stage` that decided or was tried last.

    With "sat" comes the `witness`, as VNN-COMP's result file, and with "error" only a `reason`.
    """

    instance: Instance
    result: str
    stage: str | None = None
    seconds: float | None = None
    witness: str | None = None
    reason: str | None = None


def run_instances(
    instances: Sequence[Instance], folder: Path, solver: Solver, out: Path
) -> Iterator[Result]:
    """The result of each of `instances`, whose files are in `folder`.

    Results in the journal in `out` are reused. Errors are not saved, so they are tried again.
    """
    model_at = lru_cache(maxsize=1)(_model)

    def result_of(instance: Instance) -> Result:
        net, net_name = model_at(folder / instance.model)
        path = folder / instance.property
        limit = instance.timeout if solver.timeout is None else solver.timeout
        name = f"{net_name} {_file_digest(path)} {limit}"
        if name not in journal.entries:
            start = time.monotonic()
            _, answer = solver.answer(net, path, instance.timeout)
            witness = str(answer) if answer.result == "sat" else None
            journal.add(name, [answer.result, answer.stage, time.monotonic() - start, witness])
        return Result(instance, *journal.entries[name])

    with (
        open_journal([repr(solver.backend), repr(solver.effort), solver.bound], out) as journal,
        closing(Tally("Instances", len(instances), shown=True)) as tally,
    ):
        for instance in instances:
            try:
                result = result_of(instance)
            except Exception as error:  # whatever it is, the other instances must go on
                result = Result(instance, "error", reason=error_line(error))
                say(f"line {instance.line}: error: {result.reason}")
            tally.add(result.result)
            yield result


def _model(path: Path) -> tuple[Net, str]:
    """The network, and a digest of its weights and layers that identifies it in the journal."""
    net = read_model(path)
    return net, network_digest(net) + (net.squashing if isinstance(net, Logits) else "")


def _file_digest(path: Path) -> str:
    require_file(stored_file(path))
    return file_digest(stored_file(path))
