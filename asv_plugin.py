"""Lets a bare `asv run` work on a fresh clone, with no terminal and no second copy of torch.

asv's own environments either install every dependency again, or save no results and cannot compare
commits. This one holds only the commit being measured, and borrows the rest from the Python that
runs asv.
"""

import site
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any

from asv.machine import Machine, MachineCollection
from asv.plugins.virtualenv import Virtualenv
from asv.util import UserError


class Borrowed(Virtualenv):  # type: ignore[misc]
    """A virtual environment that falls back on the caller's packages."""

    tool_name = "borrowed"

    def __init__(
        self, conf: Any, python: str, requirements: dict[str, str], tagged_env_vars: Any
    ) -> None:
        # The versions go into the environment's name, so an upgrade starts a new series of results.
        installed = {package: version(package) for package in requirements}
        super().__init__(conf, python, installed, tagged_env_vars)
        self._executable = sys.executable

    def create(self) -> None:
        super().create()
        own = self.run(["-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]).strip()
        users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
        lines = "\n".join([*users, *site.getsitepackages()])
        Path(own, "borrowed.pth").write_text(lines, encoding="utf-8")

    def _install_requirements(self) -> None:
        """They are borrowed."""


def setup() -> None:
    """Describe this machine with asv's defaults, where asv would stop to ask."""
    name = Machine.get_unique_machine_name()
    try:
        MachineCollection.load(name)
    except UserError:
        MachineCollection.save(name, Machine.get_defaults())
