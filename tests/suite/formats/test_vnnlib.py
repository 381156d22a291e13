import gzip
import re
from decimal import Decimal
from fractions import Fraction as F

import pytest

from ibpbench.errors import InputError
from ibpbench.suite.formats.vnnlib import (
    Comparison,
    Interval,
    Property,
    Region,
    parse_property,
    read_property,
    reader,
)
from ibpbench.suite.formats.vnnlib.writer import number_text, robustness_text

DECLARED = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1", "Y_2"))
BOX = "(assert (<= X_0 0.1))\n(assert (>= X_0 -0.5))\n(assert (<= X_1 2))\n(assert (>= X_1 2))\n"
RIVALS = "(assert (or\n  (and (>= Y_1 Y_0))\n  (and (>= Y_2 Y_0))\n))\n"
CLEAN = "; a (comment\n" + DECLARED + BOX + RIVALS
SIDES = (Interval(F(-1, 2), F(1, 10)), Interval(2, 2))
TIES = tuple((Comparison(((0, 1), (rival, -1)), 0, False),) for rival in (1, 2))
EXPECTED = Property(2, 3, (Region(SIDES, TIES),))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", " ; é\r").replace(" ", "\t "),
        CLEAN.replace("-0.5", "(- 5e-1)").replace("(<= X_0 0.1)", "(>= +.10 X_0)"),
        CLEAN.replace("(and (>= Y_1 Y_0))", "(or (<= Y_0 Y_1))"),
        CLEAN.replace("declare-const X_0", "declare-fun X_0 ()"),
        "(set-logic QF_LRA)" + CLEAN + "(assert (<= X_0 7)) (assert (>= X_1 1)) (check-sat)",
        f"{DECLARED}(assert (or (and {BOX.replace('assert', 'and')}))){RIVALS}",
        CLEAN.replace("0.1", "(- 0.3 (* 2 (/ 1 5 2)))").replace("X_0 -0.5", "1 (* -2 X_0)"),
        f"{DECLARED}(assert (<= -0.5 X_0 0.1)) (assert (= 2 X_1)){RIVALS}",
        f"{DECLARED}{BOX}(assert (not (and (> Y_0 Y_1) (> (- Y_0 Y_2) (* 0 X_0)))))",
        CLEAN + "(assert (or (> X_1 2) (>= X_1 2)))",
        DECLARED + BOX + "(assert (or (and (< X_0 1) (<= Y_0 Y_1)) (<= Y_0 Y_2)))",
    ],
)
def test_spellings_of_one_property(text, tmp_path):
    (tmp_path / "p.vnnlib").write_bytes(text.encode())
    assert read_property(tmp_path / "p.vnnlib") == EXPECTED


def test_each_box_keeps_its_own_conditions():
    spec = parse_property(
        f"{DECLARED}{BOX}(assert (< (/ (+ Y_0 (* 2 Y_2) 1) 3) 0))"
        "(assert (or (and (> X_0 0) (= Y_1 7)) (< X_0 -0.25)))"
    )
    shared = Comparison(((0, F(1, 3)), (2, F(2, 3))), F(-1, 3), True)
    equal = Comparison(((1, 1),), 7, False), Comparison(((1, -1),), -7, False)
    assert spec.regions == (
        Region((Interval(0, F(1, 10), open_lower=True), SIDES[1]), ((shared, *equal),)),
        Region((Interval(F(-1, 2), F(-1, 4), open_upper=True), SIDES[1]), ((shared,),)),
    )


def test_what_is_written_is_read_back():
    lower, upper = (tuple(map(Decimal, ends)) for ends in (["-5e-1", "2"], ["0.1", "2"]))
    assert parse_property(robustness_text(lower, upper, 0, 3, "note")) == EXPECTED


@pytest.mark.parametrize(
    ("number", "text"),
    [
        (Decimal("1e-7"), "0.0000001"),
        (Decimal("-0"), "0.0"),
        (F(-1200), "-1200.0"),
        (F(1, 2**20), "0.00000095367431640625"),
        (F(-1, 30), "(/ -1.0 30.0)"),
    ],
)
def test_numbers_are_written_exactly(number, text):
    assert number_text(number) == text


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (BOX + "(assert (<= X_0 X_1))", "line 10: the comparison of an input with a variable"),
        (BOX + "(assert (<= Y_0 X_1))", "an input with a variable"),
        (BOX + "(assert (>= (* Y_0 2 Y_1) 0))", "the product of variables '(* Y_0 2 Y_1)'"),
        (BOX + "(assert (>= (/ 1 Y_0) 0))", "the division by a variable"),
        (BOX + "(assert (>= (/ Y_0 (- 1 1)) 0))", "divides by zero"),
        (BOX + "(assert (>= (abs Y_0) 0))", "the arithmetic '(abs Y_0)'"),
        (BOX + "(assert (>= (/ Y_0) 0))", "the arithmetic"),
        (BOX + "(assert (xor (>= Y_0 Y_1) (>= Y_0 0)))", "the condition '(xor"),
        (BOX + "(assert (or))", "the condition '(or)'"),
        (BOX + "(assert (>= Y_3 Y_0))", "'Y_3' is neither"),
        (BOX + "(assert (>= Y_0 0,5))", "'0,5' is neither"),
        (BOX + "(assert (>= Y_0 1e999))", "'1e999' is neither"),
        (BOX + "(assert (>= Y_0 nan))", "'nan' is neither"),
        (BOX + "(assert (>= Y_0 (* 1e200 1e200)))", "too large for float64"),
        (BOX + "(assert (>= (* 1e-200 X_0) 1e200))", "too large for float64"),
        (BOX + "(assert (>= (* 1e-101 Y_0) 0))", "a coefficient outside"),
        (BOX + "(assert (>= (* 1e101 Y_0) 0))", "a coefficient outside"),
        (BOX + f"(assert (>= Y_0 0.{'1' * 4000}))", "limit of 4,000 digits"),
        (BOX + f"(assert (>= Y_0 (* {'1e-999 ' * 5})))", "limit of 4,000 digits"),
        (BOX + RIVALS * 200, "past the limit of 250,000 terms"),
        (BOX + RIVALS + "(assert (or (< X_0 0) (> X_0 0)))" * 200, "20,000,000 bounds"),
        (BOX, "no comparison of outputs"),
        (RIVALS, "X_0 has no lower bound"),
        ("(assert (or (and (= X_0 0) (= X_1 0)) (= X_0 1)))" + RIVALS, "X_1 has no lower bound"),
        (BOX + RIVALS + "(assert (>= X_0 1))", "the box is empty: no value of X_0"),
        (BOX + RIVALS + "(assert (< X_1 2))", "the box is empty: no value of X_1"),
        (BOX + RIVALS + "(declare-const X_3 Real)", "X_2 is not declared"),
        ("(declare-const speed Real)", "the variable 'speed'"),
        ("(declare-network n (declare-input X Real [3]))", "VNN-LIB 2.0"),
        ("(vnnlib-version <2.0>)", "VNN-LIB 2.0"),
        ("(push 1)", "the command '(push 1)'"),
        (BOX + RIVALS[:-3], "line 10: a bracket is never closed"),
        (")", "outside any brackets"),
        ("(" * 10_000, "limit of 50"),
    ],
    ids=lambda value: value[-30:],
)
def test_other_properties_are_refused_by_name(rest, message):
    with pytest.raises(InputError, match=re.escape(message)):
        parse_property(DECLARED + rest)


def test_unreadable_files_are_named(tmp_path, monkeypatch):
    path = tmp_path / "p.vnnlib"
    path.write_bytes(gzip.compress(CLEAN.encode()))
    with pytest.raises(InputError, match=r"p\.vnnlib: it is not plain text"):
        read_property(path)
    path.write_text("; nothing but a comment")
    with pytest.raises(InputError, match="it is empty"):
        read_property(path)
    monkeypatch.setattr(reader, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="past the limit"):
        read_property(path)
