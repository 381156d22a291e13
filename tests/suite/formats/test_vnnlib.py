import gzip
import re
from decimal import Decimal

import pytest

from ibpbench.errors import InputError
from ibpbench.suite.formats import vnnlib
from ibpbench.suite.formats.vnnlib import (
    Comparison,
    Property,
    parse_property,
    property_text,
    read_property,
)

DECLARED = "".join(f"(declare-const {name} Real)\n" for name in ("X_0", "X_1", "Y_0", "Y_1", "Y_2"))
BOX = "(assert (<= X_0 0.1))\n(assert (>= X_0 -0.5))\n(assert (<= X_1 2))\n(assert (>= X_1 2))\n"
RIVALS = "(assert (or\n  (and (>= Y_1 Y_0))\n  (and (>= Y_2 Y_0))\n))\n"
CLEAN = "; a (comment\n" + DECLARED + BOX + RIVALS
EXPECTED = Property(
    (Decimal("-0.5"), Decimal(2)),
    (Decimal("0.1"), Decimal(2)),
    3,
    (Comparison(0, 1, 0, False), Comparison(0, 2, 0, False)),
)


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
    ],
)
def test_spellings_of_one_property(text, tmp_path):
    (tmp_path / "p.vnnlib").write_bytes(text.encode())
    assert read_property(tmp_path / "p.vnnlib") == EXPECTED


def test_what_is_written_is_read_back():
    spec = parse_property(DECLARED + BOX + "(assert (or (> Y_0 1e-7) (<= Y_1 -3) (< Y_0 Y_2)))")
    assert spec.comparisons == (
        Comparison(None, 0, Decimal("-1e-7"), True),
        Comparison(1, None, -3, False),
        Comparison(0, 2, 0, True),
    )
    assert "(> Y_0 0.0000001)" in property_text(spec, "note")
    assert parse_property(property_text(spec, "note")) == spec


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        (BOX + RIVALS + "(assert (>= Y_1 Y_2))", "line 14: a conjunction of conditions"),
        (BOX + "(assert (and (>= Y_1 Y_0) (>= Y_2 Y_0)))", "conjunction of conditions"),
        (BOX + "(assert (or (>= Y_1 Y_0) (and (>= Y_1 0) (>= Y_2 0))))", "conjunction"),
        (BOX + "(assert (or (>= X_0 0) (<= X_0 -0.2)))", "disjunction of input regions"),
        (BOX + "(assert (<= X_0 X_1))", "an input with a variable"),
        (BOX + "(assert (<= Y_0 X_1))", "an input with a variable"),
        (BOX + "(assert (< X_0 1))", "strict bound"),
        (BOX + "(assert (>= (+ Y_0 Y_1) 0))", "the arithmetic '(+ Y_0 Y_1)'"),
        (BOX + "(assert (>= (- Y_0) 0))", "the arithmetic"),
        (BOX + "(assert (not (>= Y_0 Y_1)))", "the condition '(not"),
        (BOX + "(assert (= Y_0 Y_1))", "the condition '(= Y_0 Y_1)'"),
        (BOX + "(assert (or))", "the condition '(or)'"),
        (BOX + "(assert (>= 1 0))", "two numbers"),
        (BOX + "(assert (>= Y_3 Y_0))", "'Y_3' is neither"),
        (BOX + "(assert (>= Y_0 0,5))", "'0,5' is neither"),
        (BOX + "(assert (>= Y_0 1e999))", "'1e999' is neither"),
        (BOX + "(assert (>= Y_0 nan))", "'nan' is neither"),
        (BOX, "no comparison of outputs"),
        (RIVALS, "X_0 has no lower bound"),
        (BOX + RIVALS + "(assert (>= X_0 1))", "the box is empty"),
        (BOX + RIVALS + "(declare-const X_3 Real)", "X_2 is not declared"),
        ("(declare-const speed Real)", "the variable 'speed'"),
        ("(declare-network n)", "the command '(declare-network n)'"),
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
    monkeypatch.setattr(vnnlib, "MAX_BYTES", 10)
    with pytest.raises(InputError, match="past the limit"):
        read_property(path)
