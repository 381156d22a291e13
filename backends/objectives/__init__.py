"""The built-in training objectives, and the `Batch` that an objective of your own receives."""

from ibpbench.backends.objectives.batch import Batch
from ibpbench.backends.objectives.methods import (
    CCIBP,
    IBP,
    PGD,
    SABR,
    STAPS,
    TAPS,
    CrownIBP,
    ExpIBP,
    MtlIBP,
)

__all__ = ["CCIBP", "IBP", "PGD", "SABR", "STAPS", "TAPS", "Batch", "CrownIBP", "ExpIBP", "MtlIBP"]
