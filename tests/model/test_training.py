"""What a model learns, end to end."""

import math
import random
import statistics

import pytest
from harness import BACKENDS, SMALL, read_log, train

HALF = 8
LETTERS = "abcdefghijklmnop"
CHANCE = math.log(len(LETTERS))


def final_loss(folder, steps):
    return statistics.mean(step["loss"] for step in read_log(folder)[-steps:])


def loss_on_letters(folder, copies, method):
    """Trains on runs of HALF random letters, each written `copies` times, in windows of two runs.
    Each of two ranks holds one run, and no window comes twice, so a rank alone can only guess."""
    rng = random.Random(0)
    runs = ("".join(rng.choices(LETTERS, k=HALF)) for _ in range(8000))
    (folder / "letters.txt").write_text("".join(copies * run for run in runs))
    train(
        f"--data {folder / 'letters.txt'} --seq-len {2 * HALF} --batch 8 --steps 300 --lr 0.004 "
        "--layers 1 --dim 64 --heads 4 --kv-heads 4 --ffn 32 --layout contiguous "
        f"--attention {method} --out {folder / 'run'}",
        ranks=2,
    )
    return final_loss(folder / "run", steps=30)


@pytest.mark.parametrize("method", ["ring", "ulysses"])
def test_copying_from_the_other_rank_is_learned(tmp_path, method):
    """Half of the targets are copies, so a perfect model has half the loss of chance."""
    assert 0.5 * CHANCE < loss_on_letters(tmp_path, 2, method) < 0.75 * CHANCE


def test_without_copies_the_loss_stays_at_chance(tmp_path):
    assert loss_on_letters(tmp_path, 1, "ring") == pytest.approx(CHANCE, abs=0.02)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_loss_starts_at_chance_and_falls(text, tmp_path, backend):
    flags = f"--data {text} {SMALL} --layers 1 --seq-len 48 --steps 20 --lr 0.01 --out {tmp_path}"
    train(flags, backend, ranks=2)
    assert read_log(tmp_path)[0]["loss"] == pytest.approx(math.log(256), abs=0.3)
    assert final_loss(tmp_path, steps=3) < 3.2


def test_the_seed_decides_the_run_whatever_the_ranks(text, tmp_path):
    losses = {}
    for seed, ranks, flags in [(1, 1, ""), (1, 4, "--dp 2"), (2, 1, "")]:
        out = tmp_path / f"{seed}-{ranks}"
        common = f"--data {text} {SMALL} --seq-len 50 --batch 4 --steps 4 --seed {seed}"
        train(f"{common} {flags} --out {out}", ranks=ranks)
        losses[seed, ranks] = [step["loss"] for step in read_log(out)]
    assert losses[1, 4] == pytest.approx(losses[1, 1], abs=2e-5)  # 40 roundings of such a loss
    assert losses[2, 1] != pytest.approx(losses[1, 1], abs=1e-3)
