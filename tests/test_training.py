"""What a model learns, end to end."""

import math
import random
import statistics

import pytest
from harness import BACKENDS, SMALL, read_log, train

HALF = 8
LETTERS = "abcdefgh"
# A window is a full stop and HALF - 1 random letters, twice. Of its 2 * HALF targets, the first
# half's letters cannot be known, and the second half's only by looking HALF - 1 positions back.
WITH_COPYING = (HALF - 1) / (2 * HALF) * math.log(len(LETTERS))
WITHOUT_COPYING = 2 * WITH_COPYING
COPIER = (
    f"--layers 1 --dim 32 --heads 2 --kv-heads 2 --head-dim 16 --ffn 32 --seq-len {2 * HALF} "
    "--batch 8 --steps 400 --lr 0.01 --layout contiguous --threads 1"
)


@pytest.fixture(scope="module")
def copies(tmp_path_factory):
    """More windows than a run takes, so that none can be learned by heart."""
    rng = random.Random(0)
    path = tmp_path_factory.mktemp("copies") / "copies.txt"
    path.write_text(
        "".join(2 * ("." + "".join(rng.choices(LETTERS, k=HALF - 1))) for _ in range(9999))
    )
    return path


def final_loss(folder, steps=30):
    return statistics.mean(step["loss"] for step in read_log(folder)[-steps:])


@pytest.mark.parametrize("method", ["ring", "ulysses"])
def test_copying_from_the_other_rank_is_learned(copies, tmp_path, method):
    """The contiguous layout puts each letter on rank 0 and its copy on rank 1. A loss under the
    bound would mean that the model sees the future."""
    train(f"--data {copies} {COPIER} --attention {method} --out {tmp_path}", ranks=2)
    assert WITH_COPYING - 0.01 < final_loss(tmp_path) < WITH_COPYING + 0.1


def test_copying_across_documents_is_impossible(copies, tmp_path):
    train(f"--data {copies} {COPIER} --doc-token {ord('.')} --out {tmp_path}", ranks=2)
    assert final_loss(tmp_path) == pytest.approx(WITHOUT_COPYING, abs=0.05)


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
