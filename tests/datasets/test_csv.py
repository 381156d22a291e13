import csv
import gzip
import io
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ibpbench.datasets import split
from ibpbench.datasets.load import load_dataset
from ibpbench.errors import InputError

X = np.random.default_rng(0).random((6, 3))
WORDS = ["chat", "bête, noire", "bête, noire", "chat", "chat", "bête, noire"]
SIGNS = [-1, 1, 1, -1, -1, 1]


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("csv") / "data.csv"

    def load(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(path, **options)

    return load


def assert_same(data, x=X):
    np.testing.assert_array_equal(data.x, x)
    assert data.y.tolist() == SIGNS


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.data())
def test_any_way_of_saving_gives_the_same_arrays(load, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    mark = pick(".", ",")
    labels = pick(WORDS, SIGNS, [int(y < 0) for y in SIGNS], [f"{y:+}{mark}0" for y in SIGNS])
    header = pick(None, ["a", "Größe, cm", "c", "Label"], ["a", "b", "c", "kind"], [0, 1, 2, "y"])
    rows = [[*(str(v).replace(".", mark) for v in x), y] for x, y in zip(X, labels, strict=True)]
    rows = [header, *rows] if header else rows
    if pick(False, True):  # labels first
        rows = [[row[-1], *row[:-1]] for row in rows]
    if start := pick(None, [0], [1]):  # an index
        index = [pick("", "Unnamed: 0", "id")] * bool(header) + list(range(*start, 6 + start[0]))
        rows = [[number, *row] for number, row in zip(index, rows, strict=True)]
    title = pick([], [["Results"]], [["Run 7, of 2024; final"], [], ["Made by", "me"]])
    rows = [*title, *rows[:3], *pick([], [[]], [[""] * 4]), *rows[3:], *pick([], [[], []])]
    margin, padding = pick([], [""]), pick(0, 7)
    text = io.StringIO()
    csv.writer(
        text,
        delimiter=pick(",", ";", "\t", "|"),
        lineterminator=pick("\n", "\r\n", "\r"),
        quoting=pick(csv.QUOTE_MINIMAL, csv.QUOTE_ALL),
    ).writerows([*margin, *row, *[""] * (padding - len(row))] for row in rows)
    loaded = load(text.getvalue().encode(pick("utf-8", "utf-8-sig")))
    assert_same(loaded)
    assert labels is not WORDS or loaded.classes == ("bête, noire", "chat")


@pytest.mark.parametrize(("separator", "header"), list(product(" ,", ["", "a b c label"])))
def test_what_numpy_saves(load, separator, header):
    file = io.BytesIO()
    np.savetxt(file, np.c_[X, SIGNS], delimiter=separator, header=header.replace(" ", separator))
    assert_same(load(file.getvalue()))


@pytest.mark.parametrize(("index", "header"), [*product([True, False], repeat=2)])
@pytest.mark.parametrize("label", [3, "label"])
def test_what_pandas_saves(load, index, header, label):
    frame = pytest.importorskip("pandas").DataFrame(X)
    frame[label] = SIGNS
    assert_same(load(frame.to_csv(index=index, header=header)))


@pytest.mark.parametrize("header", ["", "label", "digit"])
def test_mnist_as_a_table(load, header):
    digits = load_dataset("mnist-2v5", limit=120)
    header += "".join(f",1x{i}" for i in range(784) if header)
    file = io.BytesIO()
    table = np.c_[np.where(digits.y > 0, 2, 5), np.rint(digits.x * 255)]
    np.savetxt(file, table, "%d", ",", header=header, comments="")
    data = load(file.getvalue())
    np.testing.assert_array_equal(data.x, digits.x)
    np.testing.assert_array_equal(data.y, digits.y)


@pytest.mark.parametrize(
    ("text", "label_column", "x", "classes"),
    [
        ("a,b,c\n1,0,7\n0,1,8", "B", [[1, 7], [0, 8]], "0 1"),
        ("a,b,c\n1,0,7\n0,1,8", 2, [[1, 7], [0, 8]], "0 1"),
        ("a,b,c\n1,0,7\n0,1,8", "3", [[1, 0], [0, 1]], "7 8"),
        ("1,0,7\n0,1,8", "last", [[1, 0], [0, 1]], "7 8"),
        ("1,0,7\n0,1,8", "first", [[0, 7], [1, 8]], "0 1"),
        ("height,kind\n170,p\n182,q", None, [[170], [182]], "p q"),
        ("400,410,label\n1,0,p\n0,1,q", None, [[1, 0], [0, 1]], "p q"),
        ("50,target\n10,other\n20,target", None, [[50], [10], [20]], "other target"),
        ("50,None\n10,Some", None, [[50], [10]], "None Some"),
        (",a,label\n9,5,a\n4,6,A", None, [[5], [6]], "A a"),
        (",a,label\n0.5,5,p\n4,6,q", None, [[0.5, 5], [4, 6]], "p q"),
        ("sep=;\na;label\n1,234;p\n2,5;q", None, [[1.234], [2.5]], "p q"),
        ("a\tlabel\n1,234\tp\n0,125\tq", None, [[1.234], [0.125]], "p q"),
        ("a, b, label\n 1, 2, p \n 3, 4, q", None, [[1, 2], [3, 4]], "p q"),
        (f"a,label\n1,-{2**53 + 1}\n2,-{2**53}", None, [[1], [2]], f"-{2**53 + 1} -{2**53}"),
        ("10,-\n20,+", None, [[10], [20]], "+ -"),
    ],
)
def test_labels_and_values_are_told_apart(load, text, label_column, x, classes):
    data = load(text, label_column=label_column, scale=1)
    assert (data.x.tolist(), data.classes) == (x, tuple(classes.split()))


@pytest.mark.parametrize(
    ("header", "row"),
    [
        ("file,a,b,outcome", "img{i}.png,0.5,0.25,{label}"),
        ("", "img{i}.png,0.5,0.25,{label}"),
        ("PassengerId,a,b,label", "{i},0.5,0.25,{label}"),
        ("id,a,b,label", "7{i}.0,0.5,0.25,{label}"),
        ("", "{i:e},0.5,0.25,{label:e}"),
        ("a,b,label,ID", "0.5,0.25,{label},7{i}"),
    ],
)
def test_what_numbers_or_names_the_rows_is_neither_a_value_nor_the_labels(load, header, row):
    data = load("\n".join([header, *(row.format(i=i, label=i // 10) for i in range(20))]), scale=1)
    assert data.x.tolist() == [[0.5, 0.25]] * 20
    assert data.y.tolist() == [1] * 10 + [-1] * 10
    assert "dropped as an index" in data.description


@pytest.mark.parametrize("bad", ["", "NA", "nan", "inf", "1e999", "#DIV/0!", "1_0", "5%", "1.2.3"])
@pytest.mark.parametrize("header", [[], ["Title", "", "a,b,label"], ["a,b,kind"]])
def test_a_bad_cell_is_named_wherever_it_is(load, bad, header):
    for row, column in product([0, 2, 5], [0, 1]):
        cells = [["0.5", "0.25", label] for label in "pqpqpq"]
        cells[row][column] = bad
        with pytest.raises(InputError, match=f"row {len(header) + row + 1}, column {column + 1}"):
            load("\n".join([*header, *map(",".join, cells)]))


@pytest.mark.parametrize("bad", ["1e", "1e+", "1d2", "1 2", "1\n2", "0x1", "--1", "True"])
def test_nothing_that_only_resembles_a_number_is_read_as_one(load, bad):
    with pytest.raises(InputError, match=r"row 5, column 1 .* not a number"):
        load(f'a,label\n0,p\n1,q\n0.5,p\n"{bad}",q')


def test_values_are_rounded_correctly(load):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(101, 9)) * 10.0 ** rng.integers(-20, 20, (101, 9))
    lines = [",".join([*map(repr, row), "pq"[i % 2]]) for i, row in enumerate(x.tolist())]
    data = load("\n".join(lines), scale=1)
    np.testing.assert_array_equal(data.x, x)
    np.testing.assert_array_equal(data.labels, np.arange(101) % 2)


BODY = "0.5,0.25,p\n0.75,0.5,q\n" * 2


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "file is empty"),
        ("a,b,label\n", "no rows of numbers"),
        ("1\n2\n3\n", "needs a column of labels and one of values"),
        ("id,label\n1,p\n2,q", "one of values"),
        (f"a,b,label\n{BODY}0.5", "row 6, column 2 'b' is missing"),
        (f"a,b,label\n{BODY}0.5,0.5,", "row 6, column 3 'label' has no label"),
        *(
            (f"a,b,label\n{BODY}0.5,0.5,{mark}", "row 6, column 3 .* has no label")
            for mark in ["NA", "NA ", "-", "#VALUE!"]
        ),
        (f"a,b,label\n{BODY}0,5,0.5,p", "row 6, column 4 .* outside the table"),
        (f'a,b,label\n{BODY}0.5,0.5,"p', "row 6: .*quotation marks"),
        (f"a,b,label\n{BODY}a,b,label\n{BODY}", "row 6, column 1 .* not a number"),
        (f"a,b,label\n{BODY}2.5,1.5,Total", "row 6 holds the others' totals"),
        (f"a,b,kind\nNA,NA,p\n{BODY}", "row 2, column 1"),
        (f"NA,NA,p\n{BODY}", "row 1, column 1"),
        (f"0.5\n{BODY}", "row 1"),
        (f"400,410,kind\n{BODY * 5}", "--header-row 1"),
        (f"0,1,2\n{BODY}", "--header-row 1"),
        (f"{BODY * 30}0.5,x,p", "row 121, column 2"),
        ("a,b,\n12,7,p\n30,2,q", "row 2, column 3 .* name missing from the header"),
        ("a,label\n0,5,p\n0,7,q", "row 2, column 3 .* stray separator"),
        ("a,label\n1,0\n1,1\n0,l\n0,1", "row 4, column 2 .* unlike the other labels"),
        ("a,label\n1,cat\n1,dog\n0,Cat", "row 4, column 2 .* spell them alike"),
        ("a,label\n1,cat\n1,dog\n0,ｃat.", "row 4, column 2 .* spell them alike"),
        ("a,label\n1,0\n1,0.5", "row 3, column 2 .* no whole number"),
        ("a\tlabel\n1,234\tp\n17\tq", "row 2: .* thousands separator"),
        ("a;label\n1.234;p\n17;q", "row 2: .* thousands separator"),
        ("a;label\n1.234;p\n0,5;q", "row 2, column 1 .* one decimal mark throughout"),
        ("1,0.5,0\n0,0.5,1", "column 1 or column 3 could hold the labels.*--label-column"),
        ("x,y,z\n0.5,1,0\n0.5,0,1", "column 2 'y' or column 3 'z' could hold the labels"),
        ("u,0.5,p\nv,0.5,q", "column 1 or column 3 could hold the labels"),
        ("a,sex,y\n0.5,m,0\n0.5,f,1", "column 2 'sex' or column 3 'y' could hold"),
        ("a,category,y\n0.5,1,0\n0.5,0,1", "column 2 'category' or column 3 'y' could hold"),
        ("a.png,True,0.5\nb.png,False,0.5", "column 1 or column 2 could hold the labels"),
        ("0.5,0.25\n0.75,0.5", "no column could hold the labels"),
        (b"PK\x03\x04\x00\x00\x81\x8d\x00", "not text"),
        (f"{BODY * 3000}0.5,0.5,café".encode("cp1252"), "not text in UTF-8"),
        (BODY.encode("utf-16"), "not text in UTF-8"),
    ],
    ids=lambda value: repr(value[:24]),
)
def test_what_is_ambiguous_or_wrong_is_refused_by_cause(load, content, cause):
    with pytest.raises(InputError, match=f"data.csv: .*{cause}"):
        load(content)


@pytest.mark.parametrize(
    ("label_column", "cause"),
    [("lable", "no column 'lable'.*'label'"), (0, "number from 1"), ("1", "column 1 or column 2")],
)
def test_a_label_column_must_name_one_column(load, label_column, cause):
    with pytest.raises(InputError, match=cause):
        load(f"0,1,label\n{BODY}", label_column=label_column)


def table(header, row, count=24):
    """Each row is made from its number i, the values a and b of `VALUES`, and its class y."""
    lines = [
        row.format(i=i, n=892 + i, a=a, b=b, y=i % 2, bit=i // 12, truth=i > 11, word="mf"[i // 12])
        for i, (a, b) in enumerate(VALUES[:count].tolist())
    ]
    return "\n".join([header, *lines]) + "\n"


VALUES = np.random.default_rng(1).random((24, 2)).round(4)
WITH_BIT = np.c_[VALUES, np.arange(24) // 12]


def assert_reads(data, x):
    np.testing.assert_array_equal(data.x, x)
    assert data.labels.tolist() == [0, 1] * 12


@pytest.mark.parametrize(
    ("header", "row", "x"),
    [
        ("PassengerId,a,b,label", "{n},{a},{b},{y}", VALUES),
        ("a,b,label", "{a},{b},Action|Drama {y}|War", VALUES),
        ("a,b,label", "{a},{b},kind;{y}", VALUES),
        ("a,b,e,label", "{a},{b},{truth},p{y}", WITH_BIT),
        ("a,b,kind,PatientID", "{a},{b},p{y},{y}{n}", VALUES),
        ("a,b,class_id", "{a},{b},{y}", VALUES),
        ("a,b,e1,f", "{a},{b},{bit},{y}", WITH_BIT),
    ],
)
def test_what_has_one_reading_needs_no_flag(load, header, row, x):
    assert_reads(load(table(header, row)), x)


@pytest.mark.parametrize(
    ("header", "row", "advice", "options", "x"),
    [
        (
            "a,b,Gender,Purchased",
            "{a},{b},{word},{y}",
            "'Gender' or column 4 'Purchased' .*--label-column",
            {"label_column": "last", "drop_columns": ["Gender"]},
            VALUES,
        ),
        ("sex,a,b,old", "{word},{a},{b},{y}", "--label-column", {"drop_columns": 1}, VALUES),
        ("a,b,category,fraud", "{a},{b},{bit},{y}", "'fraud'", {"label_column": 4}, WITH_BIT),
        ("lived,a,b,class,c", "{y},{a},{b},{bit},.5", "'lived'", {"drop_columns": [4, 5]}, VALUES),
        ("a,b,ok,won", "{a},{b},{truth},{y}", "'ok' or", {"label_column": "won"}, WITH_BIT),
        ("a,b,s,label", "{a},{b},{word},{y}", "--drop-columns", {"drop_columns": "s"}, VALUES),
        ("class,a,b,e", "{y},{a},{b},{bit}", "'class' or", {"label_column": 1}, WITH_BIT),
        ("a,ill,b,site", "{a},{y},{b},{word}", "'ill' or", {"drop_columns": "last"}, VALUES),
        ("400,450,class", "{a},{b},p{y}", "--header-row 1", {"header_row": 1}, VALUES),
        ("400,450,class", "{a},{b},p{y}", "--header-row 1", {"label_column": "class"}, VALUES),
        ("Title\n0,1,2", "{a},{b},{y}", "--header-row 2", {"header_row": "2"}, VALUES),
    ],
)
def test_what_has_two_readings_names_the_flag_that_settles_it(
    load, header, row, advice, options, x
):
    with pytest.raises(InputError, match=advice):
        load(table(header, row), scale=1)
    assert_reads(load(table(header, row), **options), x)


def test_flags_overrule_the_usual_reading(load):
    assert len(load(table("0,1,2", "{a},{b},{y}"), header_row="none")) == 25
    data = load(table("id,a,b,label", "{i},{a},{b},{y}"), keep_columns=["id"], scale=1)
    assert_reads(data, np.c_[0:24, VALUES])
    data = load(table("a,b,notes,label", '{a},{b},"one,\ntwo",{y}'), drop_columns=["notes"])
    assert_reads(data, VALUES)
    assert "column 3 'notes' dropped" in data.description


@pytest.mark.parametrize("digits", [3, 17])
def test_a_row_of_totals_is_no_example(load, digits):
    totals = ",".join(str(round(total, digits)) for total in [*VALUES.sum(axis=0).tolist(), 12])
    with pytest.raises(InputError, match="row 26 holds the others' totals"):
        load(table("a,b,label", "{a},{b},{y}") + totals, scale=1)


def test_labels_of_truth_keep_their_spelling(load):
    assert load("a,ok\n0.5,TRUE\n0.25,FALSE").classes == ("FALSE", "TRUE")


def test_a_late_decimal_comma_is_found_and_a_late_quotation_mark_is_named(load):
    assert load("1;p\n0;q\n" * 60 + "0,5;p").x[-1] == 0.5
    with pytest.raises(InputError, match=r"row 121: .*quotation marks"):
        load(f'{BODY * 30}0.5,0.5,"p\n{BODY}0.5,0.5,"q\n{BODY}')


def test_a_gzipped_table_is_the_same_table(tmp_path, monkeypatch):
    path, packed = tmp_path / "t.csv.gz", gzip.compress(table("a,b,label", "{a},{b},{y}").encode())
    path.write_bytes(packed)
    assert_reads(load_dataset(path), VALUES)
    path.write_bytes(packed[:-9])
    with pytest.raises(InputError, match="truncated"):
        load_dataset(path)
    monkeypatch.setattr(split, "MAX_BYTES", len(packed))
    path.write_bytes(packed)
    with pytest.raises(InputError, match="text is past the limit"):
        load_dataset(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"header_row": 0}, "number from 1"),
        ({"header_row": True}, "number from 1"),
        ({"header_row": 9}, "row 9 is not among"),
        ({"drop_columns": ["c"]}, "no column 'c'.*--drop-columns"),
        ({"drop_columns": [1.5]}, "name or number"),
        ({"drop_columns": ["a", "b"]}, "one of values"),
        ({"drop_columns": ["a"], "keep_columns": ["a"]}, "no column 'a'.*--keep-columns"),
    ],
)
def test_wrong_flags_are_refused(load, options, cause):
    with pytest.raises(InputError, match=cause):
        load(f"a,b,label\n{BODY}", **options)


def test_a_file_past_the_size_limit_is_not_read(tmp_path):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(split.MAX_BYTES + 1)
    with pytest.raises(InputError, match="past the limit"):
        load_dataset(tmp_path / "huge.csv")


def test_too_many_values_or_too_long_a_row_is_refused_before_parsing(load, monkeypatch):
    with pytest.raises(InputError, match="characters"):
        load("0," * split.MAX_LINE)
    monkeypatch.setattr(split, "MAX_VALUES", 11)
    with pytest.raises(InputError, match="12 values, past the limit"):
        load(BODY.replace("0.25", "0.2.5"))


@pytest.mark.parametrize(
    "form",
    [
        "tensor({})",
        "tensor([{}.])",
        "\"tensor({}, device='cuda:0')\"",
        '"tf.Tensor({}, shape=(), dtype=int64)"',
        "np.int64({})",
        "[{}]",
    ],
)
def test_a_printed_tensor_is_its_number(load, form):
    data = load("\n".join(["a,label", *(f"0.5,{form.format(i % 12)}" for i in range(24))]))
    assert data.classes == tuple(map(str, range(12)))
    assert data.labels.tolist() == [i % 12 for i in range(24)]
