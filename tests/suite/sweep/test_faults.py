"""Nothing is lost. Each fault here is a real one."""

import json
import os
import signal
from contextlib import contextmanager

import pytest

from ibpbench.suite.runs.folder import RunFolder
from ibpbench.suite.runs.store import read_records
from ibpbench.suite.sweep.progress import Progress
from tests.suite.sweep.commands import (
    LONG,
    PATIENCE,
    TINY,
    checkpoints,
    finals,
    interrupt,
    outcome,
    results,
    stamps,
    sweep,
    sweep_process,
    wait_until,
)

resource = pytest.importorskip("resource", reason="the faults are POSIX's")


def uninterrupted(flags, out):
    sweep(flags, out.with_name("whole"))
    return outcome(out.with_name("whole"))


@contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def flip_a_bit(path, marker=None):
    data = bytearray(path.read_bytes())
    data[data.index(marker) + len(marker) if marker else -3] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[:-20])


def test_a_killed_sweep_resumes_to_the_same_weights(out):
    flags = f"{LONG} --eps 0 0.01"
    sweep(f"{LONG} --eps 0 --eval-eps 0.01", out)
    finished = stamps(results(out) + finals(out))
    with sweep_process(f"{flags} --checkpoint-seconds 0", out) as child:
        wait_until(lambda: checkpoints(out))
        os.killpg(child.pid, signal.SIGKILL)
        child.wait(PATIENCE)
    assert "resume" in sweep(f"{flags} --dry-run", out).out
    (checkpoints(out)[0].parent / ".tmpAbC123").write_text("what a killed writer leaves")
    assert "resuming after epoch" in sweep(flags, out).err
    assert stamps(finished) == finished
    assert outcome(out) == uninterrupted(flags, out)
    assert sorted(out.glob("weights/*/*")) == finals(out)


@pytest.mark.parametrize(
    "flags",
    [
        "--backend numpy --momentum 0.9 --diagnostics --diagnostic-examples 8",
        "--backend torch",
        "--backend jax",
        "--backend torch --model mlp --optimizer adam --lr 0.01",
        "--backend jax --model mlp --optimizer adam --lr 0.01",
    ],
)
def test_a_resumed_run_is_bit_identical(out, monkeypatch, flags):
    flags = f"{TINY} --eps 0.01 --ramp 3 --epochs 4 --lr-decay cosine {flags}"
    interrupt(flags, out, monkeypatch, after=0.5)
    shares = []
    with monkeypatch.context() as patch:
        patch.setattr(Progress, "advance", lambda self, job, share: shares.append(share))
        assert sweep(flags, out).status == 0
    assert shares == [0.75, 1, 1]  # two epochs, and the end
    assert outcome(out) == uninterrupted(flags, out)


def test_a_run_resumed_on_other_hardware_names_both(out, monkeypatch):
    interrupt(TINY, out, monkeypatch, after=0.5)
    files = RunFolder(out).weights(checkpoints(out)[0].parent.name)
    checkpoint = files.read_checkpoint()
    (here,) = checkpoint.progress["hardware"]
    checkpoint.progress["hardware"] = ["0 abacus"]
    files.write_checkpoint(checkpoint)
    sweep(TINY, out)
    assert read_records(out)[0].environment.hardware == f"0 abacus + {here}"


@pytest.mark.parametrize("flags", ["", "--checkpoint-seconds 0", "--no-keep-weights"])
def test_a_full_disk_fails_new_runs_and_spares_finished_ones(out, flags):
    sweep(TINY, out)
    finished = stamps(results(out) + finals(out))
    with files_of_at_most(200):
        status, printed, _ = sweep(f"{TINY} --seeds 2 --eval-eps 0.1 {flags}", out)
    assert status == 1
    assert "File too large" in printed
    assert str(out) not in printed
    written = [path for path in out.rglob("*") if path.is_file() and ".locks" not in path.parts]
    assert stamps(written) == finished
    assert sweep(f"{TINY} --seeds 2", out).status == 0
    assert outcome(out) == uninterrupted(f"{TINY} --seeds 2", out)


def test_a_full_disk_spares_the_last_checkpoint(out, monkeypatch):
    interrupt(TINY, out, monkeypatch, after=0.5)
    with files_of_at_most(200):
        assert sweep(f"{TINY} --checkpoint-seconds 0", out).status == 1
    assert "resuming after epoch 1" in sweep(TINY, out).err
    assert outcome(out) == uninterrupted(TINY, out)


@pytest.mark.parametrize(
    ("files", "damage"),
    [
        (results, truncate),
        (results, lambda path: path.write_bytes(b"")),
        (results, lambda path: flip_a_bit(path, b'"certified_error":[0.')),
        (results, lambda path: path.write_bytes(results(path.parent)[1].read_bytes())),
        (finals, truncate),
        (finals, flip_a_bit),
    ],
)
def test_a_damaged_file_is_named_and_its_run_computed_again(out, files, damage):
    flags = f"{TINY} --seeds 2"
    sweep(flags, out)
    expected, other = outcome(out), stamps([results(out)[1], finals(out)[1]])
    damage(files(out)[0])
    status, _, said = sweep(flags, out)
    assert status == 0
    assert f"warning: {files(out)[0]}" in said
    assert outcome(out) == expected
    assert stamps(other) == other


@pytest.mark.parametrize(
    "damage", [truncate, flip_a_bit, lambda path: flip_a_bit(path, b'epoch\\\\\\": ')]
)
def test_a_damaged_checkpoint_is_named_and_not_resumed(out, monkeypatch, damage):
    flags = f"{TINY} --momentum 0.5"
    interrupt(flags, out, monkeypatch, after=0.5)
    (checkpoint,) = checkpoints(out)
    damage(checkpoint)
    assert f"warning: {checkpoint} is damaged" in sweep(flags, out).err
    assert outcome(out) == uninterrupted(flags, out)


def test_a_result_of_a_later_format_is_refused_and_kept(out):
    sweep(TINY, out)
    (path,) = results(out)
    path.write_text(json.dumps({"format": 4}))
    status, _, said = sweep(TINY, out)
    assert status == 2
    assert "upgrade ibpbench" in said
    assert json.loads(path.read_text()) == {"format": 4}


def test_two_sweeps_share_one_folder_and_compute_each_run_once(out, monkeypatch):
    flags = f"{LONG} --seeds 2"
    with sweep_process(f"{flags} --checkpoint-seconds 0", out) as other:
        held = wait_until(lambda: checkpoints(out))[0].parent.name
        other.send_signal(signal.SIGSTOP)  # until this sweep has nothing left to do but wait
        ours = []

        def release(_):
            ours.append(stamps(finals(out)))
            other.send_signal(signal.SIGCONT)
            wait_until(lambda: len(results(out)) == 2)

        with monkeypatch.context() as patch:
            patch.setattr("ibpbench.suite.sweep.driver.sleep", release)
            status, printed, said = sweep(flags, out)
        theirs = other.communicate(timeout=PATIENCE)[0]
    assert (status, other.returncode) == (0, 0)
    assert "Waiting for another sweep" in said
    assert [path.parent.name == held for path in ours[0]] == [False]
    assert stamps(ours[0]) == ours[0]
    assert printed == theirs
    assert outcome(out) == uninterrupted(flags, out)
