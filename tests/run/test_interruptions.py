"""Wherever a kill or a signal meets a run that saves and validates, a resume makes it whole."""

import signal

import numpy as np
import pytest
from folders import TINY, assert_same_run, logged_steps, steps_in
from harness import read_log, train

# It validates steps 2, 4, 6 and 8, and saves steps 3, 6 and 8.
SCHEDULE = "--steps 8 --val-every 2 --val-windows 4 --save-every 3 --bitwise 2 --resume"
# A point is the n-th use of a file once the log has some lines. Then come the step that is saved if
# the run is killed there, and the one that is saved if it gets a signal.
POINTS = {
    "step 2": ("train.bin", 1, 1, 0, 2),
    "the first save": (".partial/adamw.mean", 1, 3, 0, 3),
    "a validation with no save": ("val.bin", 2, 3, 3, 4),
    "step 5": ("train.bin", 1, 4, 3, 5),
    "the end of a save": (".partial/checksums.json", 1, 5, 3, 6),
    "between a save and its validation": ("/out$", 1, 5, 6, 6),
    "a validation after a save": ("val.bin", 3, 5, 6, 6),
    "the last save": (".partial/model.safetensors", 1, 7, 6, 8),
    "the last validation": ("val.bin", 1, 7, 8, 8),
    "the last window": ("val.bin", 4, 7, 8, 8),
}


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    """Token files, since those are opened anew for every window."""
    data, rng = tmp_path_factory.mktemp("tokens"), np.random.default_rng(0)
    for name in ("train", "val"):
        rng.integers(0, 20, 2000, np.uint16).tofile(data / f"{name}.bin")
    return f"{TINY} --data {data}/train.bin --val-data {data}/val.bin {SCHEDULE}"


@pytest.fixture(scope="module")
def unbroken(flags, tmp_path_factory):
    out = tmp_path_factory.mktemp("unbroken")
    train(f"{flags} --out {out}")
    assert [line["step"] for line in read_log(out) if "val_loss" in line] == [2, 4, 6, 8]
    return out


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def interrupt(flags, out, disturbed):
    def interrupt(point, name, ranks=1):
        """Returns the step that is saved."""
        path, use, lines, killed, stopped = POINTS[point]
        number = signal.Signals[name]
        env = disturbed | {"DISTURB": "signal", "DISTURB_SIGNAL": str(number.value)}
        env |= {"DISTURB_PATH": path, "DISTURB_AFTER": str(use)}
        env |= {"DISTURB_LOG": f"{out}/log.jsonl", "DISTURB_LINES": str(lines)}
        status, saved = 0 if point == "the last window" else 75, stopped  # nothing is left after it
        if name == "SIGKILL":
            status, saved = -number, killed
        train(f"{flags} --out {out}", ranks=ranks, status=status, env=env)
        assert max(steps_in(out), default=0) == saved
        assert logged_steps(out) == (lines if name == "SIGKILL" else saved)
        return saved

    return interrupt


@pytest.mark.parametrize("name", ["SIGKILL", "SIGUSR1", "SIGUSR2", "SIGTERM"])
@pytest.mark.parametrize("point", POINTS)
def test_a_resume_gives_the_unbroken_run(interrupt, flags, out, unbroken, point, name):
    saved = interrupt(point, name)
    finished = "val_loss" in read_log(out)[-1] and logged_steps(out) == 8
    console = train(f"{flags} --out {out}").stdout
    assert (f"resuming from step {saved}\n" in console) == (saved > 0 and not finished)
    assert_same_run(out, unbroken)


@pytest.mark.parametrize("point", ["a validation with no save", "the last validation"])
def test_two_ranks_make_up_a_validation(interrupt, out, unbroken, point):
    interrupt(point, "SIGUSR2", ranks=2)
    train(f"--out {out} --resume", ranks=2)
    assert_same_run(out, unbroken)


def test_a_validation_that_is_made_up_may_be_cut_short_too(interrupt, out, unbroken, disturbed):
    interrupt("the last validation", "SIGKILL")
    env = disturbed | {"DISTURB": "signal", "DISTURB_SIGNAL": str(signal.SIGUSR1.value)}
    env |= {"DISTURB_PATH": "step-8/adamw.mean", "DISTURB_AFTER": "1"}
    train(f"--out {out} --resume", status=75, env=env)
    train(f"--out {out} --resume")
    assert_same_run(out, unbroken)


def test_the_step_stays_in_the_log_if_its_validation_is_given_up(interrupt, out, unbroken):
    interrupt("a validation after a save", "SIGKILL")
    train(f"--out {out} --resume --val-data none")
    assert [line["loss"] for line in read_log(out)] == [line["loss"] for line in read_log(unbroken)]
    assert [line["step"] for line in read_log(out) if "val_loss" in line] == [2, 4]
