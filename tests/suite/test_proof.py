import math

import pytest

from ibpbench.backends.registry import get_backend
from ibpbench.datasets.synthetic import synthetic
from ibpbench.suite.flow.loop import FlowRecipe
from ibpbench.suite.flow.proof import ProofGrid, fit_power_law, measure_proof


def test_a_power_law_is_recovered():
    assert fit_power_law([4, 16, 64], [1.5, 0.75, 0.375]) == pytest.approx((3, -0.5, 0), abs=1e-7)


def test_no_figure_is_given_that_the_points_do_not_support():
    assert math.isnan(fit_power_law([4, 16], [2, 1]).error)
    assert math.isnan(fit_power_law([4, 16, 64], [2, 1, 0]).exponent)


def test_neurons_move_as_one_over_root_width_in_standard_training():
    grid = ProofGrid([0], [128, 512, 2048], FlowRecipe(time=4, evaluations=2, tol=0.05))
    proof = measure_proof(synthetic(8, dim=8), grid, backend=get_backend("numpy"))
    assert proof.law(0, "movement_mean").exponent == pytest.approx(-0.5, abs=0.1)
