import math
from decimal import Decimal

import numpy as np
import pytest

from ibpbench.datasets.synthetic import MAX_EPS, synthetic
from ibpbench.errors import InputError
from ibpbench.suite.reports.theory import assessment_table, verdict
from ibpbench.suite.theory import assess, rescale
from ibpbench.suite.theory.limits import theorem_limits


def test_limits_by_hand():
    # n = 2, d = 4 and δ λ0 = 1, so d^1.5 = 8, d^2.5 = 32 and n⁴ = 16.
    def limits(eps, xi=1):
        return theorem_limits((2, 4), xi=xi, lambda0=2, eps=eps, delta=0.5)

    assert limits(0).largest_eps == Decimal(1) / 256
    assert limits(0).finite_width_eps == Decimal(1) / 512
    assert limits(0).smallest_width == 128**2
    assert limits(1 / 1024).smallest_width == 256**2
    assert limits(1 / 512).smallest_width is None
    reach = math.sqrt(math.tau) * 0.01 / 384 / 32  # a small ξ makes the second term bind
    second = math.sqrt(8 * reach) / math.log(math.sqrt(4 * math.tau / reach) * 0.01)
    assert float(limits(0, xi=0.01).largest_eps) == pytest.approx(second, rel=1e-12)


def test_limits_reach_beyond_floats():
    limits = theorem_limits((10**9, 100), xi=1, lambda0=1e-100, eps=0, delta=1e-100)
    assert f"{limits.smallest_width:.3e} {limits.largest_eps:.3e}" == "1.000e+478 1.000e-432"


def test_a_setting_that_is_covered_and_its_narrower_twin():
    x = [[1, 0.1], [0.1, 1]]
    wide, narrow = (assess(x, eps=1e-9, width=width, delta=0.5) for width in (10**6, 100))
    assert wide.covered
    assert "the theorem covers this setting" in verdict(wide)
    assert not narrow.covered
    assert verdict(narrow).endswith("δ = 0.5): the network is too narrow.")


def test_the_synthetic_data_meets_the_assumptions_but_not_the_limits():
    conditions = assess(synthetic().x, eps=MAX_EPS, width=10**9).conditions
    assert [name for name, met in conditions.items() if not met] == ["eps", "width"]


def test_boxes_that_touch_are_not_separated():
    assert assess(np.eye(2), eps=0.4999, width=1).conditions["separation"]
    assert not assess(np.eye(2), eps=0.5, width=1).conditions["separation"]


def test_duplicates_and_all_zero_examples_are_named():
    x = [[1, 0.0], [0, 0], [0.5, 2], [1, -0.0], [0.5, 2], [1, 0]]
    found = assess(x, eps=0.1, width=8)
    assert not any(found.conditions.values())
    text = str(assessment_table(found))
    assert "All-zero examples: 1." in text
    assert "Duplicate examples: 0 = 3 = 5; 2 = 4." in text
    assert "no finite width" in text


def test_a_long_list_of_duplicates_is_cut_short():
    assert "8 = 9 and 20 more." in str(assessment_table(assess(np.ones((30, 2)), eps=0, width=1)))


@pytest.mark.parametrize(
    ("x", "expected"), [([[0, 0.5, 0.75]], [[0.2, 0.6, 0.8]]), ([[-2, 0, 6]], [[0.2, 0.4, 1]])]
)
def test_rescaling_repairs_the_range(x, expected):
    np.testing.assert_allclose(rescale(x, eps=0.2), expected)
    assert assess(rescale(x, eps=0.2), eps=0.2, width=1).conditions["range"]


@pytest.mark.parametrize("wrong", [{"delta": 0}, {"delta": 1}, {"eps": -1}, {"width": 0}])
def test_a_wrong_setting_is_named(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        assess(np.eye(2), **{"eps": 0, "width": 1} | wrong)


def test_there_is_no_range_to_rescale_into_at_a_radius_of_one():
    with pytest.raises(InputError, match="below 1"):
        rescale(np.eye(2), eps=1)
