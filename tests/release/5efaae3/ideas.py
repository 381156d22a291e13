"""A user's objectives. The keys of stored runs hold a hash of this file, so it never changes."""

from dataclasses import dataclass


@dataclass
class Blend:
    alpha: float = 0.5

    def __call__(self, batch):
        return blend(batch, self.alpha)


def blend(batch, alpha=0.5):
    return batch.loss((1 - alpha) * batch.clean_margins + alpha * batch.margin_bounds())
