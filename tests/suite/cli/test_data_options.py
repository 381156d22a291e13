import argparse

import pytest

from ibpbench.errors import InputError
from ibpbench.suite.cli.data_options import DATA_FLAGS, add_data_options, load_from_options


def parse(*words):
    parser = argparse.ArgumentParser()
    add_data_options(parser)
    return parser.parse_args(words)


def test_every_flag_defaults_to_none():
    assert vars(parse()) == dict.fromkeys(DATA_FLAGS)


def test_a_commands_defaults_apply_until_a_flag_overrides_them():
    train, test = (load_from_options(parse(), s, default_limit=5) for s in ("train", "test"))
    assert (train.name, len(train), len(test)) == ("mnist-2v5", 5, 5)
    train = load_from_options(parse("--data", "synthetic", "--limit", "7"), default_limit=5)
    assert (train.name, len(train)) == ("synthetic", 7)


def test_every_flag_reaches_the_reader(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("a,b,c\n2,-1,4\n6,0,8\n1,1,3\n5,1,7\n")
    flags = ["--classes", "-1", "+1", "--label-column", "b", "--limit", "2", "--scale", "8"]
    train = load_from_options(parse("--data", str(path), *flags))
    assert (train.x * 8).tolist() == [[2, 4], [1, 3]]
    assert (train.classes, train.labels.tolist()) == (("-1", "1"), [0, 1])
    with pytest.raises(InputError, match="no test split"):
        load_from_options(parse("--data", str(path), *flags), "test")


def test_the_flags_of_a_table_reach_the_reader(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("id,400,500,kind\n1,0.5,7,p\n0,0.25,8,q\n")
    flags = ["--header-row", "1", "--drop-columns", "500", "--keep-columns", "id"]
    train = load_from_options(parse("--data", str(path), *flags))
    assert train.x.tolist() == [[1, 0.5], [0, 0.25]]
