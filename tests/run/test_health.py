"""No good checkpoint is deleted, and a run that diverges goes back to a good one."""

import math
import os
import random
import re
import shutil
import subprocess

import pytest
from folders import TINY, assert_same_run, curve, live_run, steps_in
from harness import ENV, command, passes, read_log, refused, train, write_text

ABOUT_AS_GOOD = 0.6  # in loss; this model goes from 5.5 to under 1, and a broken one has 6 or more


@pytest.fixture
def flags(tmp_path, text):
    """A level rate. Validation at every step tells the tests how good each checkpoint really is."""
    val = write_text(tmp_path / "val.txt", 1000, seed=1)
    flags = f"{TINY} --data {text} --val-data {val} --val-every 1 --val-windows 31"
    return f"{flags} --steps 9999 --warmup 0 --out {tmp_path}/out --resume"


def rate(lr):
    return f"--lr {lr} --min-lr {lr}"


def test_a_few_lucky_steps_make_no_checkpoint_healthy():
    passes("test_health", "", "cpu")


@pytest.mark.parametrize("seed", [*range(9), 23, 28, 54, 103])
def test_the_best_checkpoint_survives_any_history(tmp_path, flags, seed):
    rng, out = random.Random(seed), tmp_path / "out"
    keep, best, quality = rng.choice([1, 1, 2, 3]), math.inf, {}
    for turn in range(9):
        lr = rng.choice([5e-3, 5e-3, 5e-3, 1, 1e3, 1e30]) if turn else 5e-3
        stop = max(steps_in(out), default=0) + rng.choice([1, 2, 5, 9, 30])
        every = rng.choice([1, 1, 2, 7])
        more = f"{rate(lr)} --keep {keep} --save-every {every} --stop-after {stop}"
        argv = command("train", f"{flags} {more}")
        done = subprocess.run(argv, env=ENV, capture_output=True, text=True, timeout=100)
        assert done.returncode == 0 or "not finite" in done.stderr, done.stderr
        quality |= {r["step"]: r["val_loss"] or math.inf for r in read_log(out)}
        best = min([best, *(quality[int(n)] for n in re.findall(r"saved .*-(\d+)", done.stdout))])
        left = [quality[step] for step in steps_in(out)]
        assert 1 <= len(left) <= keep + 2 and min(left) <= best + ABOUT_AS_GOOD, (turn, more)
        if done.returncode:
            assert left[-1] <= best + ABOUT_AS_GOOD, (turn, more)


@pytest.mark.parametrize("keep, every", [(1, 1), (2, 3), (3, 10)])
def test_a_sound_run_that_finishes_leaves_what_was_asked(tmp_path, text, keep, every):
    train(f"{TINY} --data {text} --steps 300 --keep {keep} --save-every {every} --out {tmp_path}")
    assert steps_in(tmp_path) == [300 - every * n for n in reversed(range(keep))]


@pytest.mark.parametrize("step, lr", [(20, 3), (2, 1e30)])
def test_a_stop_after_a_breaking_update_keeps_the_one_before(tmp_path, flags, step, lr):
    train(f"{flags} --keep 1 {rate(5e-3)} --stop-after {step}")
    train(f"{flags} {rate(lr)} --stop-after {step + 1}")
    assert steps_in(tmp_path / "out") == [step, step + 1]


def test_a_rising_rate_falls_back_to_the_best(tmp_path, flags):
    """The rate rises slowly enough for the model to learn first, and then to decay bit by bit."""
    train(f"{flags} --warmup 9000 {rate(3)} --save-every 10 --val-every 10 --stop-after 1200")
    assert "continue from" in refused(f"{flags} {rate(1e30)}", status=1)
    quality = {r["step"]: r.get("val_loss") or math.inf for r in read_log(tmp_path / "out")}
    best = min(quality.values())
    assert quality[1200] > best + ABOUT_AS_GOOD
    assert quality[steps_in(tmp_path / "out")[-1]] <= best + ABOUT_AS_GOOD


@pytest.mark.parametrize("protection", ["file", "link"])
def test_falling_back_takes_a_protected_checkpoint(tmp_path, flags, protection):
    out = tmp_path / "out"
    train(f"{flags} --keep 1 {rate(5e-3)} --stop-after 20")
    if protection == "file":
        (out / "step-20/keep").touch()
    else:
        (out / "step-20").symlink_to(shutil.move(out / "step-20", tmp_path / "elsewhere"))
    assert "continue from step-20" in refused(f"{flags} {rate(1e30)} --save-every 1", status=1)
    assert os.readlink(out / "latest") == "step-20"


@pytest.fixture
def harder(tmp_path):
    """Flags for 60 steps on one letter, 150 on a random choice of two, and then of eight."""
    rng = random.Random(0)
    easy = b"a" * 32 * 60 + bytes(rng.choices(b"ab", k=32 * 150))
    hard = bytes(rng.choices(b"cdefghij", k=32 * 600))
    (tmp_path / "harder.txt").write_bytes(easy + hard)
    flags = f"{TINY} --data {tmp_path}/harder.txt --no-shuffle --steps 800 --warmup 0"
    return f"{flags} {rate(1e-2)} --save-every 50"


@pytest.mark.parametrize("lr, status", [(3, 0), (1e30, 1)])
def test_harder_data_is_not_taken_for_damage(tmp_path, harder, lr, status):
    out = tmp_path / "out"
    train(f"{harder} --out {out} --stop-after 500")
    assert steps_in(out) == [450, 500]
    train(f"--out {out} --resume {rate(lr)}", status=status)
    assert 500 in steps_in(out)


def test_windows_on_which_all_are_worse_than_random_decide_nothing(tmp_path):
    """Both checkpoints are sure that b follows a, and in the windows after them it never does."""
    (tmp_path / "text.txt").write_bytes(b"ab" * 16 * 203 + b"a" * 32 * 100)
    flags = f"{TINY} --data {tmp_path}/text.txt --no-shuffle --steps 202 --warmup 0 {rate(3e-2)}"
    console = train(f"{flags} --save-every 200 --keep 1 --out {tmp_path}/out").stdout
    assert steps_in(tmp_path / "out") == [200, 202] and "not shown to be as good" in console


@pytest.mark.parametrize("backend, split", [("cpu", ""), ("cpu", "--fsdp all"), ("emu", "")])
def test_comparing_checkpoints_changes_no_bit(tmp_path, harder, backend, split):
    """With --keep 99, no checkpoint has to go, so none is compared."""
    flags = f"{harder} {split} --save-every 10 --stop-after 130"
    for keep in (1, 99):
        train(f"{flags} --keep {keep} --out {tmp_path}/{keep}", backend, 2 if split else 1)
    assert_same_run(tmp_path / "1", tmp_path / "99")
    assert min(steps_in(tmp_path / "1")) > 60  # only a comparison lets those of the easy data go


def test_the_newest_good_checkpoint_survives_without_the_log(tmp_path, flags):
    out = tmp_path / "out"
    train(f"{flags} {rate(5e-3)} --save-every 20 --stop-after 40")
    (out / "log.jsonl").unlink()
    train(f"{flags} {rate(3)} --save-every 5 --stop-after 65")
    assert 40 in steps_in(out)


def test_a_run_that_was_never_good_starts_afresh(tmp_path, flags):
    assert "start afresh" in refused(f"{flags} {rate(50)} --save-every 1", status=1)


def test_a_resumed_fine_tuning_on_harder_data_falls_back_one_checkpoint(tmp_path, harder):
    train(f"{harder} --stop-after 50 --out {tmp_path}/base")
    train(f"{harder} --init {tmp_path}/base/latest --stop-after 500 --out {tmp_path}/out")
    assert "from step-500" in refused(f"--out {tmp_path}/out --resume {rate(1e30)}", status=1)


def test_a_checkpoint_that_holds_infinity_is_set_aside(tmp_path, flags):
    assert "start afresh" in refused(
        f"{flags} {rate(1e30)} --weight-decay 1e12 --save-every 1", status=1
    )
    assert (tmp_path / "out/diverged-1").exists()


def test_another_run_s_checkpoint_is_left_alone(tmp_path, harder):
    train(f"{harder} --dim 64 --stop-after 3 --out {tmp_path}/other")
    train(f"{harder} --stop-after 500 --out {tmp_path}/out")
    shutil.move(tmp_path / "other/step-3", tmp_path / "out")
    train(f"--out {tmp_path}/out --resume")
    assert steps_in(tmp_path / "out") == [3, 750, 800]


def test_a_checkpoint_that_is_edited_at_once_never_enters_the_run(tmp_path, harder):
    flags = f"{harder} --keep 1 --stop-after 260"
    train(f"{flags} --out {tmp_path}/whole")
    with live_run(flags, tmp_path / "out", past_step=199) as process:
        weights = tmp_path / "out/step-200/model.safetensors"
        while not weights.exists() and process.poll() is None:
            pass
        with weights.open("r+b") as file:
            file.seek(-4000, os.SEEK_END)
            file.write(bytes(4000))
        assert process.wait(60) in (0, 1)
    seen = curve(tmp_path / "out")
    assert seen == curve(tmp_path / "whole")[: len(seen)]
