"""A user's objectives. Tests copy this file to where a user would keep it."""

from dataclasses import dataclass


@dataclass
class Blend:
    alpha: float = 0.5

    def __call__(self, batch):
        return blend(batch, self.alpha)


def blend(batch, alpha=0.5):
    attacked = batch.margins_at(batch.attack(steps=1))
    return batch.loss((1 - alpha) * attacked + alpha * batch.margin_bounds())
