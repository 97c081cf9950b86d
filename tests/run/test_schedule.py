"""What happens between the steps of a run: validation, timed saves, and the step's line."""

import os
import re
import shutil
import statistics
import subprocess

import pytest
from harness import REFERENCE, ROOT, SMALL, read_log, train, write_text

# At this rate no weight moves, so every step and validation sees the same model.
STILL = f"--init {REFERENCE}/llama --lr 0 --seq-len 40"


@pytest.mark.parametrize(
    "ranks, flags, windows",
    [(1, "", 5), (2, "", 5), (2, "--dp 2", 5), (4, "--dp 4", 3), (4, "--dp 2 --bitwise 2", 1)],
)
def test_validation_is_the_mean_loss_of_its_first_windows(tmp_path, text, ranks, flags, windows):
    val = REFERENCE / "text.txt"
    train(f"{STILL} --data {val} --no-shuffle --steps {windows} --out {tmp_path}/each")
    losses = [step["loss"] for step in read_log(tmp_path / "each")]
    flags += f" --data {text} --val-data {val} --val-windows {windows} --batch 4 --steps 1"
    train(f"{STILL} {flags} --out {tmp_path}/all", ranks=ranks)
    (step,) = read_log(tmp_path / "all")
    assert step["val_loss"] == pytest.approx(statistics.mean(losses), abs=2e-5)


@pytest.mark.parametrize("flags, steps", [("", [7]), ("--val-every 3", [3, 6, 7])])
def test_validation_comes_when_asked_and_at_the_end(tmp_path, text, flags, steps):
    flags += f" --data {text} --val-data {REFERENCE}/text.txt --steps 7 --out {tmp_path}"
    assert train(f"{STILL} {flags}").stdout.count("val loss") == len(steps)
    assert [step["step"] for step in read_log(tmp_path) if "val_loss" in step] == steps


@pytest.mark.parametrize(
    "flag, scored", [("", 8), ("--val-windows all", 12), ("--val-windows 99", 12)]
)
def test_the_banner_gives_the_windows_that_are_scored(tmp_path, flag, scored):
    val = write_text(tmp_path / "val.txt", 12 * 40 + 1)
    console = train(f"{STILL} --val-data {val} --steps 0 {flag} --out {tmp_path}/run").stdout
    assert re.search(rf"^val .* 12 windows.* {scored} are scored", console, re.MULTILINE)
    assert sum(read_log(tmp_path / "run")[0]["val_targets_by_position"]) == 40 * scored


@pytest.mark.parametrize("copy", [True, False])
def test_validation_on_a_copy_of_a_source_gets_a_notice(tmp_path, text, copy):
    first, val = (write_text(tmp_path / f"{seed}.txt", seed=seed) for seed in (1, 2))
    if copy:
        shutil.copy(text, val)
    console = train(f"{STILL} --data {first} --data {text} --val-data {val} --steps 1").stdout
    notices = re.findall("^notice: .*", console, re.MULTILINE)
    assert [str(val) in line and str(text) in line for line in notices] == [True] * copy


def test_a_descent_longer_than_the_run_starts_at_the_peak(tmp_path, text):
    flags = f"{STILL} --data {text} --steps 6 --warmup 2 --lr 1e-3 --min-lr 0 --decay-steps 50"
    train(f"{flags} --out {tmp_path} --stop-after 3")
    train(f"{flags} --out {tmp_path} --resume --stop-after 4")
    train(f"--out {tmp_path} --resume")
    rates = [step["lr"] for step in read_log(tmp_path)]
    assert rates == pytest.approx([5e-4, 1e-3, 7.5e-4, 5e-4, 2.5e-4, 0])


@pytest.mark.parametrize("flags, steps", [("", [4, 8, 9]), ("--save-every 5", [5, 9])])
def test_a_run_saves_every_30_minutes_unless_told_otherwise(tmp_path, text, flags, steps):
    """The fourth step is the first to end after three pauses of 11 minutes."""
    clock = tmp_path / "clock.so"
    build = [os.environ.get("CC", "cc"), "-shared", "-fPIC", ROOT / "tests/preload/clock.c"]
    subprocess.run([*build, "-o", clock], check=True)
    env = {"LD_PRELOAD": str(clock), "CLOCK_LOG": f"{tmp_path}/log.jsonl"}
    train(f"{STILL} --data {text} --steps 9 --keep 9 --out {tmp_path} {flags}", env=env)
    assert sorted(int(path.name[5:]) for path in tmp_path.glob("step-*")) == steps


@pytest.mark.parametrize("ranks, flags", [(1, ""), (4, "--dp 2"), (2, "--doc-token 46")])
def test_the_step_line_counts_the_arithmetic(tmp_path, ranks, flags):
    (tmp_path / "d.txt").write_text(".ten bytes" * 100)
    flags += f" {SMALL} --data {tmp_path}/d.txt --seq-len 200 --batch 2 --steps 1"
    console = train(f"{flags} --out {tmp_path}/run", ranks=ranks).stdout
    number, unit = re.search(r"([\d.]+)([kMGT]?) FLOP/s", console).groups()
    rate = float(number) * 1000 ** ["", *"kMGT"].index(unit)

    weights = int(re.search(r"(\d+) parameters", console)[1])
    keys_per_query = ((10 if "--doc-token" in flags else 200) + 1) / 2
    per_token = 6 * weights + 14 * keys_per_query * 2 * 4 * 32  # layers, heads, head size
    assert rate / read_log(tmp_path / "run")[0]["tokens_per_s"] == pytest.approx(per_token, 0.006)
