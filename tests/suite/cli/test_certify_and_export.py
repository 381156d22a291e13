import csv
import json
from fractions import Fraction
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest

from ibpbench.backends.network.activations import ReLU
from ibpbench.backends.network.layers import Dense, Flatten
from ibpbench.backends.network.networks import Network
from ibpbench.suite.certification.output.examples import FILES
from ibpbench.suite.certification.problems.classifier import RobustnessProblem
from ibpbench.suite.certification.search.verifier import Outcome, Verifier
from ibpbench.suite.cli.main import main
from ibpbench.suite.formats.models import load_model, save_model
from ibpbench.suite.formats.vnnlib import read_property

DATA = "net.safetensors --data data.npz --backend numpy"
VERDICTS = ["certified", "undecided", "attacked", "misclassified"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a command beside a model, and test examples that earn one verdict each at ε = 0.1."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IBPBENCH_CACHE", str(tmp_path / "cache"))
    net = Network((1,), [Dense([[1.0], [1.0]]), ReLU(), Dense([[1.0, -0.5]], [-0.25])])
    save_model(net, "net.safetensors")
    test = {"x_test": [[0.9], [0.7], [0.55], [0.4]], "y_test": ["=big"] * 4}
    np.savez("data.npz", x_train=[[1.0], [0.0]], y_train=["=big", "small"], **test)

    def run(command, status=0):
        assert main(command.split()) == status
        printed = capsys.readouterr()
        return printed.err if status else printed.out

    return run


def test_the_table_brackets_the_error_and_names_the_methods(run):
    printed = run(f"certify {DATA} --eps 0.1 0")
    rows = [line.split() for line in printed.splitlines()]
    assert ["0", "3", "0", "0", "1", "25.00%", "25.00%", "0", "25.00%"] in rows
    assert ["0.1", "1", "1", "1", "1", "50.00%", "75.00%", "0", "75.00%"] in rows
    assert "PGD" in printed
    assert "PGD" not in run(f"certify {DATA} --eps 0.1 --no-attack")


def test_a_radius_may_be_a_fraction(run, capsys):
    printed = json.loads(run(f"certify {DATA} --eps 2/255 0.1 --no-attack --format json"))
    assert [result["eps"] for result in printed["results"]] == [2 / 255, 0.1]
    for text in "2/0", "2/", "1/2/3":
        with pytest.raises(SystemExit):
            run(f"certify {DATA} --eps {text}")
        assert f"invalid radius value: '{text}'" in capsys.readouterr().err


def test_json_and_the_choice_of_split(run):
    printed = json.loads(run(f"certify {DATA} --eps 0.1 --format json"))
    assert printed["results"][0]["verdicts"] == VERDICTS
    assert printed["radii"] == [0.1333, 0.06666, 0.01666, 0]
    printed = json.loads(run(f"certify {DATA} --eps 0.1 --clip 0 1 --split train --format json"))
    assert printed["results"][0]["certified"] == 2


@pytest.mark.parametrize(("split", "other"), [("test", "train"), ("train", "test")])
def test_one_split_is_enough(run, split, other):
    np.savez("data.npz", **{f"x_{split}": [[0.9], [0.4]], f"y_{split}": ["=big", "small"]})
    printed = json.loads(run(f"certify {DATA} --eps 0.01 --format json"))
    assert printed["results"][0]["certified"] == 2
    assert f"no {other} split" in run(f"certify {DATA} --eps 0.01 --split {other}", status=2)


@pytest.mark.parametrize(
    ("images", "inputs", "fits"),
    [
        ((3, 5, 6), (5, 6, 3), True),
        ((1, 5, 6), (1, 6, 5), False),
        ((1, 5, 6), (5, 6, 1), True),
        ((1, 5, 6), (1, 1, 30), True),
        ((90,), (5, 6, 3), True),
    ],
)
def test_images_are_never_read_in_another_layout(run, images, inputs, fits):
    weight = np.ones((1, np.prod(inputs)))
    save_model(Network(inputs, [Flatten(), Dense(weight)]), "net.safetensors")
    np.savez("data.npz", x_train=np.full((2, *images), 0.5), y_train=[0, 1])
    printed = run(f"certify {DATA} --eps 0.1 --format csv", status=0 if fits else 2)
    assert ("0.1,1,0,0,1," if fits else f"the network takes {inputs}") in printed


def test_the_saved_files(run):
    run(f"certify {DATA} --eps 0.1 0.3 --out out")
    rows = list(csv.DictReader(Path("out/examples.csv").read_text().splitlines()))
    assert [row["verdict_0.1"] for row in rows] == VERDICTS
    assert (rows[0]["class"], rows[0]["certified_radius"]) == ("'=big", "0.1333")
    assert float(rows[0]["margin_0.1"]) == pytest.approx(0.05)
    saved = np.load("out/counterexamples.npz")
    assert (saved["example"].tolist(), saved["eps"].tolist()) == ([1, 2], [0.3, 0.1])
    np.testing.assert_allclose(saved["x"], [[0.4], [0.45]])
    assert Path("out/certified_accuracy.png").read_bytes().startswith(b"\x89PNG")


def test_every_output_says_which_stage_decided(run):
    command = f"certify {DATA} --backend torch --eps 0.1 --bound complete --timeout 600 --out out"
    printed = run(command)
    rows = [line.split() for line in printed.splitlines()]
    assert ["0.1", "2", "0", "1", "1", "50.00%", "50.00%", "0", "50.00%"] in rows
    assert ["0.1", "1", "1", "0", "0", "1", "0", "0", "0", "0"] in rows
    (row,) = csv.DictReader(run(f"{command} --format csv").splitlines())
    assert (row["certified"], row["certified by CROWN"], row["attacked by PGD"]) == ("2", "1", "1")
    printed = json.loads(run(f"{command} --format json"))
    assert (printed["bound"], printed["timeout"]) == ("complete", 600)
    assert printed["results"][0]["stage_counts"]["certified"]["crown"] == 1
    rows = csv.DictReader(Path("out/examples.csv").read_text().splitlines())
    assert [row["stage_0.1"] for row in rows] == printed["results"][0]["stages"]
    assert printed["results"][0]["stages"] == ["ibp", "crown", "attack", ""]


def test_a_folder_keeps_what_was_searched(run, monkeypatch, capsys):
    command = f"certify {DATA} --backend torch --eps 0.1 --bound complete --out out".split()
    monkeypatch.setattr(Verifier, "decide", lambda *_, **__: Outcome("timeout", "branching", None))
    main(command)
    first = capsys.readouterr()
    assert "a --timeout above 30" in first.err
    monkeypatch.setattr(Verifier, "decide", None)
    main(command)
    assert capsys.readouterr().out == first.out


def test_export_hands_over_the_undecided(run):
    assert "1 property" in run(f"export {DATA} --eps 0.1 --out out --timeout 60")
    assert Path("out/instances.csv").read_text() == "model.onnx,example_1_eps_0.1.vnnlib,60\n"
    (side,) = read_property("out/example_1_eps_0.1.vnnlib").regions[0].box
    assert 0 <= Fraction(0.7) - Fraction(0.1) - side.lower < 2e-16
    assert 0 <= side.upper - Fraction(0.7) - Fraction(0.1) < 2e-16


def test_exported_properties_get_the_examples_verdicts(run):
    run(f"export {DATA} --eps 0.1 --out out --all")
    answers = [
        run(f"certify out/{model} --property out/{name} --backend numpy --restarts 2").split()[0]
        for model, name, _ in csv.reader(Path("out/instances.csv").read_text().splitlines())
    ]
    assert answers == ["unsat", "unknown", "sat", "sat"]
    rows = csv.DictReader(run("certify out/instances.csv --restarts 2 --format csv").splitlines())
    assert [row["result"] for row in rows] == ["unsat", "unsat", "sat", "sat"]


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("[!.]*")}


@pytest.mark.parametrize(
    ("flags", "written"),
    [
        (f"{DATA} --eps 0.1", {"model.onnx", "instances.csv", "example_1_eps_0.1.vnnlib"}),
        ("net.safetensors", {"model.onnx"}),
    ],
)
def test_a_new_export_removes_the_old_one_and_none_of_the_users_files(run, flags, written):
    run(f"export {DATA} --eps 1e-5 8/255 --clip 0 1 --all --out out")
    exported = Path("out/example_0_eps_1e-05.vnnlib").read_bytes()
    own = {
        "notes.txt": b"mine",
        "kept.vnnlib": exported,
        "example_0_eps_0.5.vnnlib": exported,
        "example_9_eps_0.1.vnnlib": b"; by hand \xff",
    }
    for name, content in own.items():
        Path("out", name).write_bytes(content)
    run(f"export {flags} --out out")
    assert contents("out").keys() == written | own.keys()
    assert own.items() <= contents("out").items()


@pytest.mark.parametrize("name", ["instances.csv", "example_1_eps_0.1.vnnlib"])
def test_export_replaces_no_list_or_property_of_the_users(run, name):
    run(f"export {DATA} --eps 0.2 --all --out out")
    Path("out", name).write_text("acas.onnx,prop_1.vnnlib,116\n")
    before = contents("out")
    assert "left alone" in run(f"export {DATA} --eps 0.1 --out out", status=2)
    assert contents("out") == before


@pytest.mark.parametrize(
    ("command", "name"),
    [
        *((f"certify {DATA} --eps 0.1 --out out", name) for name in (*FILES, "journal.jsonl")),
        (f"export {DATA} --eps 0.1 --out out", "model.onnx"),
        ("export net.safetensors --out out", "model.onnx"),
        ("export net.safetensors --out out/mine.onnx", "mine.onnx"),
    ],
)
def test_a_file_of_the_users_is_refused_before_any_work(run, monkeypatch, command, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    monkeypatch.setattr(RobustnessProblem, "judge", None)
    assert "left alone" in run(command, status=2)
    assert [(path.name, path.read_text()) for path in Path("out").iterdir()] == [(name, "mine")]


def test_each_command_replaces_its_own_files_and_no_others(run):
    commands = [
        "export net.safetensors --out out/copy.onnx",
        f"export {DATA} --eps 0.1 --out out",
        "certify out/instances.csv --backend numpy --no-attack --out out",
        f"certify {DATA} --eps 0.1 --out out",
    ]
    for command in commands * 2:
        run(command)
    assert contents("out").keys() >= {"copy.onnx", "model.onnx", "results.csv", *FILES}


def test_a_failure_in_writing_leaves_the_earlier_results_whole(run, monkeypatch):
    run(f"certify {DATA} --eps 0.1 --no-attack --out out")
    before = contents("out")
    monkeypatch.setattr(np, "savez", Mock(side_effect=KeyboardInterrupt))
    run(f"certify {DATA} --eps 0.2 --no-attack --out out", status=130)
    assert contents("out") == before


def test_a_model_alone_leaves_a_users_list_and_what_it_names(run):
    run(f"export {DATA} --eps 0.1 --out out")
    Path("out/instances.csv").write_text("other.onnx,example_1_eps_0.1.vnnlib,60\n")
    before = contents("out")
    run("export net.safetensors --out out")
    assert contents("out") == before


def test_an_interrupted_export_leaves_the_old_one(run, monkeypatch):
    run(f"export {DATA} --eps 0.1 --out out")
    before = contents("out")
    save_model(Network((1,), [Dense([[2.0]])]), "net.safetensors")
    monkeypatch.setattr("ibpbench.suite.cli.export.certify_at", Mock(side_effect=KeyboardInterrupt))
    run(f"export {DATA} --eps 0.2 --out out", status=130)
    assert contents("out") == before


def test_a_warning_names_the_exported_model(run, capsys):
    save_model(Network((1,), [Dense([[0.1]])]), "net.safetensors")
    assert main(["export", "net.safetensors", "--out", "out"]) == 0
    assert capsys.readouterr().err.endswith(f"rounded to float32 in {Path('out/model.onnx')}\n")


@pytest.mark.parametrize("folder", ["eps0.1", "cnn.small", "x.pt/"])
def test_a_folders_name_may_have_a_dot(run, folder):
    run(f"export net.safetensors --out {folder}")
    assert contents(folder).keys() == {"model.onnx"}


def test_export_converts_a_model_alone(run):
    run("export net.safetensors --out folder")
    run("export folder/model.onnx --out again.safetensors")
    assert load_model("again.safetensors").outputs == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"certify {DATA}", "--eps E"),
        (f"certify {DATA} --eps -1", "--eps must be"),
        (f"certify {DATA} --eps 0.1 --clip 0 0.5", "outside the clip range"),
        (f"certify {DATA} --eps 0.1 --steps 0", "steps must be"),
        (f"certify {DATA} --eps 0.1 --no-attack --restarts 3", "do not go with --no-attack"),
        (f"certify {DATA} --eps 0.1 --timeout 5", "choose a bound"),
        (f"certify {DATA} --eps 0.1 --bound crown --out out", "needs --backend torch or jax"),
        (f"certify {DATA} --property p.vnnlib", "--data does not go with --property"),
        ("certify net.safetensors --property p.vnnlib", "p.vnnlib"),
        ("certify absent.onnx --eps 0.1", "absent.onnx does not exist"),
        (f"export {DATA} --out out", "add --eps"),
        ("export net.safetensors --out out --restarts 3", "--restarts is for properties"),
        (f"export {DATA} --eps 0.1 --out net.onnx", "need a folder"),
        (f"export {DATA} --eps 0.1 --out out --timeout 0", "--timeout must be"),
        ("export net.safetensors --out x.pt", "a .onnx or .safetensors file, or a folder"),
        ("export net.safetensors --out x.ONX", "cannot write the file x.ONX"),
        (f"export {DATA} --eps 0.1 --out x.vnnlib", "cannot write the file x.vnnlib"),
        ("export net.safetensors --out net.safetensors", "the model itself"),
    ],
)
def test_mistakes_are_one_line_and_write_nothing(run, command, message):
    (line,) = run(command, status=2).splitlines()
    assert message in line
    assert sorted(path.name for path in Path().iterdir()) == ["data.npz", "net.safetensors"]
