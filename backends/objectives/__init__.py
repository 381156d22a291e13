"""Training objectives: the field's, and the `Batch` that one of your own is written against."""

from ibpbench.backends.objectives.batch import Batch
from ibpbench.backends.objectives.methods import IBP, PGD, SABR, TAPS, CrownIBP, MtlIBP

__all__ = ["IBP", "PGD", "SABR", "TAPS", "Batch", "CrownIBP", "MtlIBP"]
