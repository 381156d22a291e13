"""Progress on standard error: a bar on a terminal, and otherwise a line for each run."""

import time
from collections.abc import Mapping

from tqdm import tqdm

from ibpbench.suite.progress import say
from ibpbench.suite.runs.record import RunRecord
from ibpbench.suite.sweep.worker.job import Job

_BAR = "{desc} {percentage:3.0f}%|{bar}| {elapsed} so far, about {remaining} left"
_SILENT_SECONDS = 60  # with no bar, how long a run may go on before it gets a line


class Progress:
    """Shows the progress of jobs. `costs` gives each one's relative cost, by its key."""

    def __init__(self, costs: Mapping[str, float]) -> None:
        self._costs, self._shares, self._ended = costs, dict.fromkeys(costs, 0.0), 0
        self._total, self._said_at = sum(costs.values()), time.monotonic()
        self._bar = tqdm(
            desc=f"0/{len(costs)} runs",
            total=self._total,
            bar_format=_BAR,
            disable=None,
            leave=False,
            smoothing=0,
            miniters=0,
        )

    def advance(self, key: str, share: float) -> None:
        """Note that `share` of a job is done. A flow that restarts does not move the bar back."""
        gain = max(0.0, min(share, 1.0) - self._shares[key])
        self._shares[key] += gain
        self._bar.update(min(gain * self._costs[key], self._total - self._bar.n))
        if self._bar.disable and share < 1 and time.monotonic() - self._said_at >= _SILENT_SECONDS:
            self._say(f"{key}: {share:.1%} done")

    def finish(self, job: Job, record: RunRecord) -> None:
        """Note that `job` has ended with `record`."""
        self._ended += 1
        count = f"{self._ended}/{len(self._costs)}"
        self._bar.set_description_str(f"{count} runs", refresh=False)
        self.advance(job.key, 1)
        if self._bar.disable or record.reason:
            ending = ": ".join(filter(None, [record.status, record.reason]))
            self._say(f"[{count}] {job.spec.trained_by} {job.key}: {ending}")

    def close(self) -> None:
        """Clear the bar."""
        self._bar.close()

    def _say(self, line: str) -> None:
        say(line)
        self._said_at = time.monotonic()
