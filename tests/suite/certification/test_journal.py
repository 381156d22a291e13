import json

import pytest

from ibpbench.errors import InputError
from ibpbench.suite.certification.problems.journal import FORMAT, JOURNAL_FILE, open_journal
from ibpbench.suite.progress import Tally


def add(folder, subject="task", **entries):
    with open_journal(subject, folder) as journal:
        for name, value in entries.items():
            journal.add(name, value)
    return journal.entries


def test_each_subject_has_its_own_entries(tmp_path):
    add(tmp_path, first=["proved", None])
    add(tmp_path, "another", first=2.5)
    assert add(tmp_path) == {"first": ["proved", None]}
    assert add(tmp_path, "another") == {"first": 2.5}


def test_a_line_that_is_cut_anywhere_costs_only_itself(tmp_path):
    add(tmp_path, first=1, second=2)
    path = tmp_path / JOURNAL_FILE
    whole = path.read_bytes()
    for end in range(whole.rindex(b'{"format'), len(whole) - 1):
        path.write_bytes(whole[:end])
        add(tmp_path, third=3)
        assert add(tmp_path) == {"first": 1, "third": 3}


def test_damaged_lines_and_later_formats_are_passed_over(tmp_path):
    add(tmp_path, first="unknown", second=2)
    path = tmp_path / JOURNAL_FILE
    _, first, second = path.read_text().splitlines()
    later = json.dumps(json.loads(second) | {"format": FORMAT + 1})
    lines = [first.replace("unknown", "proved"), later, "[]", "7", "{}", "[" * 10**5, ""]
    path.write_bytes("\n".join(lines).encode() + b"\xff\n")
    assert add(tmp_path) == {}


def test_work_goes_on_where_nothing_can_be_written(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("IBPBENCH_CACHE", str(tmp_path / "file"))
    with pytest.warns(UserWarning, match="an interruption will lose") as caught:
        assert add(None, first=1, second=2) == {"first": 1, "second": 2}
    assert len(caught) == 1


def test_a_users_file_is_never_appended_to(tmp_path):
    (tmp_path / JOURNAL_FILE).write_text('{"day": 1}\n')
    with pytest.raises(InputError, match="left alone"):
        add(tmp_path, first=1)
    assert (tmp_path / JOURNAL_FILE).read_text() == '{"day": 1}\n'


def test_without_a_terminal_progress_is_in_lines(capsys):
    tally = Tally("Examples", 3, shown=True, seconds=0)
    for result in ("timeout", "proved", "proved"):
        tally.add(result)
    assert capsys.readouterr().err.splitlines()[-1] == "Examples: 3 of 3 (2 proved, 1 timeout)"
