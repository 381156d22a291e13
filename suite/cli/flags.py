"""What several commands say to their user in the same way."""

import argparse
from collections.abc import Sequence

from ibpbench.errors import InputError


def refuse_flags(args: argparse.Namespace, names: Sequence[str], reason: str) -> None:
    """Refuse any of these flags that was given, since it would be ignored."""
    for name in names:
        if getattr(args, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} {reason}")
