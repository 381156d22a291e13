"""λ0 and the separation radius of all the shipped digits."""

import math

from .common import Once, require_full_size

# From an independent implementation.
LAMBDA0, SEPARATION_RADIUS = 2.136604850500, 0.310179390905


class FullTheory(Once):
    """What `ibpbench theory` works out for 11,379 examples. A wrong answer fails the benchmark."""

    def setup(self) -> None:
        require_full_size()
        from functools import partial

        import ibpbench as ib

        x = ib.load_dataset("mnist-2v5").x
        self.assess = partial(ib.theory.assess, x, eps=0.001, width=2048)

    def time_assess(self) -> None:
        found = self.assess()
        values = (found.lambda0, LAMBDA0), (found.separation.radius, SEPARATION_RADIUS)
        for value, expected in values:
            if not math.isclose(value, expected, rel_tol=1e-10):
                raise AssertionError(f"found {value!r} in place of {expected!r}")

    def peakmem_assess(self) -> None:
        self.assess()
