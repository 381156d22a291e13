"""What several commands say to their user in the same way."""

import argparse
from collections.abc import Sequence
from typing import Any

from ibpbench.errors import InputError


def refuse_flags(args: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    """Refuse any of these flags that was given, since it would be ignored."""
    for name in names:
        if getattr(args, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} {reason}")


def clip_from_flag(numbers: Any) -> Any:
    """The value of --clip: LOW HIGH, or each feature's low end and then each one's high end."""
    if numbers is None or len(numbers) <= 2 or len(numbers) % 2:
        return numbers
    return [numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]]
