"""Following the errors on examples that a run does not train on."""

from ibpbench.backends.backend import Backend
from ibpbench.backends.network.inputs import check_examples_and_labels
from ibpbench.backends.network.networks import Net
from ibpbench.datasets.dataset import Dataset
from ibpbench.suite.diagnostics.probe import Probe
from ibpbench.suite.evaluation import check_data, error_rate, inputs_of, labels_for, mean_loss
from ibpbench.suite.training.recipe import Recipe, perturbation_of


def held_out_probe(held_out: Dataset, start: Net, recipe: Recipe, backend: Backend) -> Probe:
    """A probe of a network's IBP loss, certified error and clean error on `held_out`.

    `held_out` is first checked against the network `start`, which knows its classes.
    """
    check_data(start, held_out)
    x, y = inputs_of(held_out), labels_for(start, held_out)
    boxes = [perturbation_of(recipe).at(eps) for eps in sorted({0.0, recipe.eps})]
    check_examples_and_labels(start, x, y, boxes[0])

    def measure(net: Net) -> dict[str, float]:
        margins = backend.rival_margins(net, x, y, *boxes)
        return {
            "held_out_loss": mean_loss(margins[-1]),
            "held_out_certified_error": error_rate(margins[-1]),
            "held_out_clean_error": error_rate(margins[0]),
        }

    return measure
