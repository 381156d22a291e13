"""Progress on standard error: a bar on a terminal, and lines from the logger "ibpbench".

What a user should act on is no progress, and goes through `warnings.warn`.
"""

import logging
import sys
import time
from collections import Counter
from typing import Any

from tqdm import tqdm

from ibpbench.text import plain


class _AboveBars(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(plain(self.format(record)), file=sys.stderr)


# A sweep may take hours, so progress shows unless the user has set the logger's level.
_log = logging.getLogger("ibpbench")
_log.setLevel(_log.level or logging.INFO)
_log.addHandler(_AboveBars())
_log.propagate = False


def say(message: str) -> None:
    """Log a line of progress."""
    _log.info(message)


def progress_bar(
    task: str, total: float | None, unit: str = "", *, shown: bool = True, **options: Any
) -> "tqdm[Any]":
    """A bar that is drawn only on a terminal, and only if the task turns out to be slow."""
    options = {"leave": False, "delay": 1, "mininterval": 1} | options
    return tqdm(desc=task, total=total, unit=unit, disable=not shown or None, **options)


class Tally:
    """Counts the results of `total` searches. With no bar, it writes a line every `seconds`."""

    def __init__(self, title: str, total: int, *, shown: bool, seconds: float = 30) -> None:
        self._title, self._total, self._shown, self._seconds = title, total, shown, seconds
        self._counts: Counter[str] = Counter()
        self._said_at = time.monotonic()
        self._bar = tqdm(
            desc=title, total=total, leave=False, smoothing=0, disable=not shown or None
        )

    def add(self, result: str) -> None:
        """One more search has ended."""
        self._counts[result] += 1
        counts = ", ".join(f"{count:,} {name}" for name, count in self._counts.most_common())
        self._bar.set_postfix_str(counts, refresh=False)
        self._bar.update()
        if self._shown and self._bar.disable and time.monotonic() - self._said_at >= self._seconds:
            say(f"{self._title}: {self._counts.total():,} of {self._total:,} ({counts})")
            self._said_at = time.monotonic()

    def close(self) -> None:
        """Clear the bar."""
        self._bar.close()
