"""Rows share a table only under one protocol, and --recheck believes nothing but the prover."""

import contextlib
import csv
import io
import json
import shutil
import zlib
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest

import ibpbench as ib
from ibpbench.suite.certification.problems.archive import Archive, write_archive
from ibpbench.suite.cli.main import main
from ibpbench.suite.formats.native import network_digest
from ibpbench.suite.leaderboard import boards, page
from ibpbench.suite.reports.charts.fronts import front_chart
from ibpbench.suite.runs.store import read_records, write_record
from ibpbench.suite.sweep.spec import experiment

TRACK = """
track = "track-toy"
limit = 48
sample = 24
bound = "crown"
keep_weights = false
model = "mlp"
width = 12
eps = 0.06
clip = [0, 1]
optimizer = "adam"
lr = 0.01
epochs = 6
batch_size = 16
seeds = 2
"""
IDEA = """
open("ran", "w").close()

def mine(batch):
    return batch.loss(batch.clean_margins)
"""
EXAMPLES = ib.load_dataset("mnist-2v5", "test", limit=24)


@pytest.fixture(scope="module")
def swept(tmp_path_factory):
    folder = tmp_path_factory.mktemp("swept")
    (folder / "track-toy.toml").write_text(TRACK)
    (folder / "ideas.py").write_text(IDEA)
    with contextlib.chdir(folder):
        ib.sweep("track-toy.toml", out="shipped/track-toy")
        ib.sweep("track-toy.toml", objective="ideas.py:mine", out="mine")
    (folder / "ran").unlink()
    return folder


@pytest.fixture
def command(swept, tmp_path, monkeypatch, capsys):
    """Runs in a copy of `swept`, whose track and IBP row stand for the shipped ones."""
    shutil.copytree(swept, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(boards, "SHIPPED", tmp_path / "shipped")
    monkeypatch.setattr(experiment, "SHIPPED", tmp_path)
    monkeypatch.setattr(page, "front_chart", lambda groups: None)  # drawing is slow

    def run(*words):
        capsys.readouterr()
        status = main(words)
        return status, *capsys.readouterr()

    return run


def board(command, *words):
    status, out, said = command("leaderboard", *words, "--format", "csv")
    return status, {row["entry"]: row for row in csv.DictReader(io.StringIO(out))}, said


def my_run(seed=0):
    return next(run for run in read_records("mine") if run.settings["seed"] == seed)


def my_file(name):
    return Path("mine/weights", my_run().key, name)


def rewrite_claim(**changes):
    path = my_file("proofs.zip")
    with contextlib.closing(Archive(path, "examples")) as archive, ZipFile(path) as saved:
        claim, members = archive.claim, [(n, saved.read(n)) for n in saved.namelist()[1:]]
    write_archive(path, claim | changes, members)


def rewrite_score(seed=0, **changes):
    run = my_run(seed)
    scores = [replace(s, **changes) if s.bound == "crown" else s for s in run.scores]
    write_record(replace(run, scores=scores), Path("mine"))


def test_an_entry_joins_the_shipped_rows_and_holds_without_running_its_code(command):
    status, rows, _ = board(command, "mine", "--recheck")
    assert status == 0
    assert {entry: row["proofs"] for entry, row in rows.items()} == dict.fromkeys(rows, "holds")
    assert [row["track"] for row in rows.values()] == ["track-toy"] * 2
    assert not Path("ran").exists()
    assert sorted(p.name for p in Path("mine/weights").glob("*/*")) == [
        "final.safetensors",
        "proofs.zip",
    ]
    net = ib.load_model(my_file("final.safetensors"))
    asked = {"eps": 0.06, "clip": (0, 1), "arithmetic": "real"}
    proved = 1 - ib.certify(net, EXAMPLES, bound="crown", **asked).certified_error
    assert proved > 1 - ib.certify(net, EXAMPLES, **asked).certified_error  # proofs were needed
    assert float(rows["mine"]["proofs certified"]) == pytest.approx(proved)
    letters = "".join(my_run(seed).scores[-1].verdicts for seed in (0, 1))
    for column, kinds in ("certified", "c"), ("attack", "cu"), ("clean", "cua"), ("undecided", "u"):
        assert float(rows["mine"][column]) == pytest.approx(np.mean([v in kinds for v in letters]))


def test_the_shipped_rows_count_once_however_they_are_named(command):
    shutil.copytree("shipped", "copy")
    for folders in [], ["results/tracks"], ["shipped", "shipped/track-toy"], ["copy"]:
        status, out, _ = command("leaderboard", *folders, "--format", "csv")
        assert (status, len(out.splitlines())) == (0, 2), folders


def other_weights():
    net = ib.load_model(my_file("final.safetensors"))
    blank = EXAMPLES.x.max(axis=0).ravel() == 0  # so that only the robustness changes
    net.parameters[0][:, blank] = 1
    ib.save_model(net, my_file("final.safetensors"))
    return net


def a_perfect_score(*, in_the_proofs=False):
    rewrite_score(verdicts="c" * 24, clean_error=0, certified_error=0, undecided=0)
    if in_the_proofs:
        rewrite_claim(verdicts=["c" * 24])


def an_easier_claim(data=EXAMPLES, **changes):
    """True proofs, and the figures that go with them, for another question."""
    asked = {"eps": 0.06, "clip": (0, 1), "arithmetic": "real", "bound": "crown"} | changes
    result = ib.certify(ib.load_model(my_file("final.safetensors")), data, out="easy", **asked)
    shutil.copy("easy/proofs.zip", my_file("proofs.zip"))
    errors = {name: getattr(result, name) for name in ("clean_error", "certified_error")}
    letters = "".join(verdict[0] for verdict in result.verdicts)
    rewrite_score(verdicts=letters, undecided=letters.count("u") / 24, **errors)


@pytest.mark.parametrize(
    ("alter", "cause"),
    [
        (other_weights, "other weights"),
        (lambda: rewrite_claim(model=network_digest(other_weights())), "prover rejects"),
        (lambda: rewrite_score(certified_error=0.001), "seed 0 are not those of its verdicts"),
        (lambda: rewrite_score(1, certified_error=0.001), "seed 1 are not those of its verdicts"),
        (a_perfect_score, "not those that its proofs are for"),
        (lambda: a_perfect_score(in_the_proofs=True), "prover rejects"),
        (lambda: an_easier_claim(eps=0.001), "not for the track's radius"),
        (lambda: an_easier_claim(std=2), "not for the track's radius"),
        (lambda: an_easier_claim(ib.load_dataset("mnist-2v5", limit=24)), "not those of"),
        (lambda: my_file("proofs.zip").write_bytes(b"PK"), "damaged"),
        (
            lambda: ib.save_model(ib.build_network("mlp", EXAMPLES), my_file("final.safetensors")),
            "parameters",
        ),
    ],
)
def test_an_altered_row_fails_even_with_its_checksums_rewritten(command, alter, cause):
    alter()
    status, rows, said = board(command, "mine", "--recheck")
    assert (status, [row["proofs"] for row in rows.values()]) == (1, ["holds", "FAILS"])
    assert cause in said
    assert not rows["mine"].get("certified bold")


def test_a_damaged_file_is_named_by_its_path_within_the_entry(command):
    (proofs := my_file("proofs.zip")).write_bytes(b"PK")
    assert f"weights/{proofs.parent.name}/proofs.zip" in board(command, "mine", "--recheck")[2]


def test_a_file_edited_by_hand_fails_and_its_row_is_not_ranked(command):
    path = Path("mine", f"{my_run(1).key}.run.json")
    path.write_text(path.read_text().replace('"certified_error":', '"certified_error":0,"was":'))
    status, rows, said = board(command, "mine", "--recheck")
    assert (status, list(rows)) == (1, ["shipped", "mine"])
    assert path.name in said
    assert "1 of 2 seeds" in rows["mine"]["method"]


def test_a_row_without_proofs_is_not_checked(command):
    my_file("proofs.zip").unlink()
    status, rows, _ = board(command, "mine", "--recheck")
    assert (status, rows["mine"]["proofs"]) == (0, "not checked")
    assert board(command, "mine")[1]["shipped"]["proofs"] == "saved"


def test_another_protocol_has_a_table_of_its_own(command):
    ib.sweep("track-toy", epochs=1, out="short")
    _, rows, _ = board(command, "mine", "short")
    assert rows["mine"]["track"] == rows["shipped"]["track"] == "track-toy"
    assert rows["short"]["track"] == "Not track-toy, since it differs in epochs"
    for run in read_records("short"):
        write_record(replace(run, track=my_run().track), Path("short"))
    status, rows, said = board(command, "mine", "short", "--recheck")
    assert (status, "short" in rows, "its epochs is not" in said) == (1, False, True)


@pytest.mark.parametrize("keep_weights", [True, False])
def test_runs_from_outside_the_track_gain_their_proofs_when_they_enter_it(command, keep_weights):
    Path("plain.toml").write_text(TRACK.replace('track = "track-toy"', ""))
    ib.sweep("plain.toml", keep_weights=keep_weights, out="late")
    assert command("leaderboard", "late")[0] == 2
    ib.sweep("track-toy", out="late")
    row = board(command, "late", "--recheck")[1]["late"]
    assert (row["method"], row["proofs"]) == ("IBP", "holds")


def test_a_model_trained_elsewhere_is_marked_and_its_name_stays_text(command, monkeypatch):
    name = '=<script>alert("x")</script>'
    model = str(my_file("final.safetensors"))
    assert (
        command("score", "track-toy", model, "--name", name, "--std", "1", "--out", "far")[0] == 0
    )
    monkeypatch.setattr(page, "front_chart", front_chart)
    status, rows, _ = board(command, "mine", "far", "--recheck")
    row = rows["far/elsewhere"]
    assert (status, row["proofs"], row["method"]) == (0, "holds", f"'{name} (trained elsewhere)")
    assert (row["certified"], row["certified bold"]) == (rows["mine"]["proofs certified"], "")
    text = Path("leaderboard/index.html").read_text("utf-8")
    assert ("<script" in text, "&lt;script" in text, "<img" in text) == (False, True, True)


def test_a_model_that_takes_its_pixels_in_another_order_gets_the_same_row(command):
    net = ib.load_model(my_file("final.safetensors"))
    by_columns = [ib.Reshape((28, 28)), ib.Permute((1, 0)), ib.Reshape(net.input_shape), net.graph]
    ib.save_model(ib.Network((784,), by_columns, classes=net.classes), "columns.safetensors")
    for out, order in ("far", "cwh"), ("mistaken", "chw"):
        stated = "--model-order", order, "--mean", "0", "--out", out
        assert command("score", "track-toy", "columns.safetensors", *stated)[0] == 0
    status, rows, _ = board(command, "mine", "far", "mistaken", "--recheck")
    assert (status, rows["far/elsewhere"]["proofs"]) == (0, "holds")
    assert rows["far/elsewhere"]["certified"] == rows["mine"]["proofs certified"]
    assert rows["mistaken/elsewhere"]["certified"] != rows["mine"]["proofs certified"]


def test_an_entry_does_not_choose_the_file_that_it_is_checked_on(command):
    x, y = EXAMPLES.x, EXAMPLES.labels
    for name, tested in ("own.npz", x), ("other.npz", x / 2):
        np.savez(name, x_train=x, y_train=y, x_test=tested, y_test=y)
    ib.sweep("track-toy", data="own.npz", seeds=1, out="own")
    flags = [], ["--data", "other.npz"], ["--data", "own.npz"]
    assert [board(command, "own", "--recheck", *given)[0] for given in flags] == [2, 1, 0]


def test_a_field_of_the_wrong_kind_costs_only_its_own_row(command):
    path = Path("mine", f"{my_run().key}.run.json")
    saved = path.read_text()
    places = [(part,) for part in json.loads(saved)["run"]]
    places += [
        ("settings", name) for name in ("objective", "objective_code", "seed", "ramp", "backend")
    ]
    places += [("track", "name"), ("data", "name"), ("environment", "hardware")]
    places += [("scores", -1, "clean_error"), ("track", "protocol", "seed")]
    for *parents, last in places:
        part = run = json.loads(saved)["run"]
        for parent in parents:
            part = part[parent]
        part[last] = {"<i>": [1]}
        checksum = zlib.crc32(json.dumps(run, sort_keys=True, separators=(",", ":")).encode())
        path.write_text(json.dumps({"format": 3, "crc32": checksum, "run": run}))
        status, rows, _ = board(command, "mine")
        assert (status, "shipped" in rows) == (0, True), last
        assert "<i>" not in Path("leaderboard/index.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"eps": [0.1, 0.2]}, "same eps"), ({"bound": "ibp"}, "proofs"), ({"validation": 8}, "test")],
)
@pytest.mark.filterwarnings("ignore:sample saves")
def test_a_sweep_that_cannot_make_a_row_is_refused(command, settings, cause):
    with pytest.raises(ib.InputError, match=cause):
        ib.sweep("track-toy", out="none", **settings)
