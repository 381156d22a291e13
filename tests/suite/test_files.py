import pytest

from ibpbench.errors import InputError
from ibpbench.suite.files import OutputFolder, replacing, require_file


def test_a_file_is_replaced_only_when_the_new_one_is_complete(tmp_path):
    path = tmp_path / "result"
    path.write_text("old")
    with replacing(path) as temporary:
        temporary.write_text("new")
        assert path.read_text() == "old"
    assert path.read_text() == "new"
    assert list(tmp_path.iterdir()) == [path]


def test_an_interruption_leaves_the_old_file_and_nothing_else(tmp_path):
    def interrupted():
        with replacing(path) as temporary:
            temporary.write_text("ne")
            raise KeyboardInterrupt

    path = tmp_path / "result"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt):
        interrupted()
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("name", "message"), [("a/b", "does not exist"), ("", "is a folder")])
def test_a_bad_place_is_named(tmp_path, name, message):
    with pytest.raises(InputError, match=message), replacing(tmp_path / name):
        pass


@pytest.mark.parametrize(("name", "message"), [("a", "does not exist"), ("", "is a folder")])
def test_a_file_to_read_must_be_one(tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        require_file(tmp_path / name)


def write(output, keep_earlier=False, **files):
    with output.replacing(keep_earlier=keep_earlier) as staged:
        for name, text in files.items():
            (staged / name).write_text(text)


def contents(folder):
    return {file.name: file.read_text() for file in folder.glob("[!.]*")}


def test_a_new_output_replaces_all_of_the_old_one_and_nothing_else(tmp_path):
    output = OutputFolder(tmp_path, "report")
    (tmp_path / "notes").write_text("mine")
    write(output, table="1", figure="1", edited="1")
    (tmp_path / "edited").write_text("mine")
    write(output, table="2")
    assert contents(tmp_path) == {"notes": "mine", "edited": "mine", "table": "2"}
    write(output, keep_earlier=True, figure="3")
    write(output, keep_earlier=True, table="4")
    assert contents(tmp_path) == {"notes": "mine", "edited": "mine", "table": "4", "figure": "3"}


@pytest.mark.parametrize("whose", ["the user's", "edited", "another command's", "a link"])
def test_an_output_in_the_way_of_another_file_changes_nothing(whose, tmp_path):
    output = OutputFolder(tmp_path, "report")
    write(output, figure="1", **({"table": "1"} if whose == "edited" else {}))
    if whose == "another command's":
        write(OutputFolder(tmp_path, "export"), table="1")
    elif whose == "a link":
        (tmp_path / "table").symlink_to("figure")
    else:
        (tmp_path / "table").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(InputError, match="table"):
        write(output, figure="2", table="2")
    assert contents(tmp_path) == before


def test_a_manifest_reaches_nothing_outside_its_folder(tmp_path):
    output = OutputFolder(tmp_path / "out", "report")
    write(output, table="1")
    (tmp_path / "table").write_text("1")
    (manifest,) = output.path.glob(".*")
    manifest.write_text(manifest.read_text().replace("table", "../table"))
    write(output, figure="2")
    assert (tmp_path / "table").exists()
