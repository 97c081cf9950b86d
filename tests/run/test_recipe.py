"""Mixed sources, several validation sets, and the schedule's flags."""

import json
import math
import random
import re
import struct

import numpy as np
import pytest
from folders import digest
from harness import SMALL, read_log, refused, train, write_text
from masks import write_masked

TINY = "--layers 1 --dim 16 --heads 2 --ffn 16 --seq-len 8 --threads 1"


def repeated(flag, paths):
    return " ".join(f"{flag} {path}" for path in paths)


def texts(folder, *sizes):
    return [write_text(folder / f"{n}.txt", size, seed=n) for n, size in enumerate(sizes)]


def losses(flags, out):
    """With no learning, a step's loss tells which window it had."""
    train(f"{TINY} --lr 0 {flags} --out {out}")
    return [step["loss"] for step in read_log(out)]


@pytest.mark.parametrize(
    "shares", [[3, 2], [0.7, 0.05, 0.25], [random.Random(n).uniform(1, 30) for n in range(50)]]
)
def test_every_prefix_holds_each_share(tmp_path, shares):
    paths = [tmp_path / f"{n}.txt" for n in range(len(shares))]
    for n, path in enumerate(paths):
        path.write_text(chr(48 + n) * 30)
    train(f"{TINY} --steps 0 {repeated('--val-data', paths)} --out {tmp_path}/a")
    known = np.array([one["loss"] for one in read_log(tmp_path / "a")[0]["val_sets"]])
    flags = f"{repeated('--data', paths)} --steps 1500 --mix {','.join(map(str, shares))}"
    is_of = np.abs(known[:, None] - losses(flags, tmp_path / "b")) < 2e-6
    assert (is_of.sum(0) == 1).all()
    due = np.outer(shares, np.arange(1, 1501)) / sum(shares)
    assert np.abs(is_of.cumsum(1) - due).max() <= math.ceil(math.log2(len(paths)))


def test_each_source_keeps_its_own_order_and_epochs(tmp_path):
    a, b = texts(tmp_path, 8 * 5 + 1, 8 * 20 + 1)
    first, second = (losses(f"--data {p} --steps 30", tmp_path / p.stem) for p in (a, b))
    turns = [(n + 1) * 3 // 5 > n * 3 // 5 for n in range(50)]
    mixed = losses(f"--data {a} --data {b} --mix 3,2 --steps 50", tmp_path / "mixed")
    assert [x for x, turn in zip(mixed, turns, strict=True) if turn] == first
    assert [x for x, turn in zip(mixed, turns, strict=True) if not turn] == second[:20]
    one_epoch = losses(f"--data {a} --data {b} --epochs 1", tmp_path / "sizes")
    assert sorted(one_epoch) == sorted(first[:5] + second[:20])
    banner = train(f"{TINY} --data {a} --data {b} --mix 3,2 --steps 50 --stop-after 1").stdout
    assert re.findall(r"share of (.*)%, for (.*) epochs", banner) == [("60", "6"), ("40", "1")]


@pytest.mark.parametrize("count", [2, 3, 50])
def test_one_hash_over_ranks_groups_and_a_resume(tmp_path, count):
    paths = texts(tmp_path, *[200] * (count - 1))
    write_masked(tmp_path / "masked.npy")
    flags = f"{TINY} {repeated('--data', [*paths, tmp_path / 'masked.npy'])} --bitwise 2 --batch 16"
    flags += f" --steps 4 --mix {','.join(str(1 + n % 3) for n in range(count))}"
    train(f"{flags} --out {tmp_path}/one")
    train(f"{flags} --out {tmp_path}/parts --stop-after 2 --dp 2", ranks=4)
    train(f"--out {tmp_path}/parts --resume --attention ulysses", ranks=2)
    assert digest(tmp_path / "one") == digest(tmp_path / "parts")


def test_packed_and_plain_sources_mix(run, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "Some short text."}\n' * 40)
    run("a.jsonl --pack 32 --val-fraction 0")
    flags = f"--seq-len 32 --data {write_text(tmp_path / 'long.txt')} --data out/train --mix 1,1"
    alone = losses("--seq-len 32 --data out/train --steps 2", tmp_path / "alone")
    assert losses(f"{flags} --steps 4", tmp_path / "both")[::2] == alone
    assert json.loads((tmp_path / "both/run.json").read_text())["doc_token"] == 255


def test_a_resume_refuses_another_mix(tmp_path):
    a, b, c = texts(tmp_path, 200, 200, 200)
    out = f"--out {tmp_path}/run --resume"
    train(f"{TINY} --data {a} --data {b} --mix 3,2 --steps 3 --stop-after 1 {out}")
    assert '--mix changes from "3,2" to "2,3"' in refused(f"{out} --mix 2,3")
    for paths in ([b, a], [a, c]):
        assert "hash of --data" in refused(f"{out} {repeated('--data', paths)}")
    assert "--mix takes" in refused(f"{out} --data {a} {b}")
    train(f"{TINY} --data {a} --data {b} --steps 3 --stop-after 1 {out.replace('/run', '/sizes')}")
    assert "--mix changes" in refused(f"{out.replace('/run', '/sizes')} --mix 3,2")


@pytest.mark.parametrize("mix", ["1", "1,2,3", "0,1", "1,-2", "1,x", "1,", "1,nan", "inf,1", "3:2"])
def test_bad_shares(tmp_path, mix):
    line = refused(f"{TINY} {repeated('--data', texts(tmp_path, 99, 99))} --mix={mix}")
    assert "a positive number for each source" in line and f"'{mix}' for 2 sources" in line


@pytest.mark.parametrize(
    "headers, words",
    [
        ([(20240520, 1, 300, 7), (20240520, 1, 300, 8)], "different vocabularies"),
        ([(20240520, 1, 0, 0), (20240801, 7, 0, 0)], "16 bits in one"),
        ([(20240520, 1, 0, 0), (20240520, 1, 280, 7)], "past the vocabulary"),
        ([None, (20240520, 1, 300, 7)], "bytes in one"),
    ],
)
def test_sources_of_different_tokenizers(tmp_path, text, headers, words):
    paths = [text]
    for n, header in enumerate(filter(None, headers)):
        magic, version, vocab, fingerprint = header
        head = struct.pack(
            "<3i4s2iQ992x", magic, version, 99, b"vocb" * bool(vocab), vocab, 0, fingerprint
        )
        paths.append(tmp_path / f"{n}.bin")
        paths[-1].write_bytes(head + np.full(99, 290, "<u4" if version == 7 else "<u2").tobytes())
    assert words in refused(f"{TINY} {repeated('--data', paths[-2:])}")


def test_a_source_that_records_no_tokenizer_gets_a_notice(tmp_path):
    head = struct.pack("<3i4s2iQ992x", 20240520, 1, 99, b"vocb", 300, 0, 7)
    (tmp_path / "a.bin").write_bytes(head + np.ones(99, "<u2").tobytes())
    np.save(tmp_path / "b.npy", np.ones(99, "<u2"))
    output = train(f"{TINY} --data {tmp_path}/b.npy --data {tmp_path}/a.bin --steps 1").stdout
    assert f"nothing shows that --data {tmp_path}/b.npy is of the tokenizer of" in output


@pytest.mark.parametrize("backend, ranks, split", [("cpu", 4, "--dp 2 --fsdp 2"), ("emu", 2, "")])
def test_each_set_has_the_loss_of_a_run_on_it_alone(tmp_path, backend, ranks, split):
    write_masked(masked := tmp_path / 'a "b".npy')
    paths = [*texts(tmp_path, 2 * 16 + 1, 900), masked]
    flags = f"{SMALL} --seq-len 16 --steps 0 --val-windows 3 {split}"
    sets = [f"--val-data '{path}'" for path in paths]
    console = train(f"{flags} {' '.join(sets)} --out {tmp_path}/all", backend, ranks).stdout
    [together] = read_log(tmp_path / "all")
    for n, (path, one) in enumerate(zip(paths, together["val_sets"], strict=True)):
        train(f"{flags} {sets[n]} --out {tmp_path}/{n}", backend, ranks)
        [alone] = read_log(tmp_path / str(n))
        keys = ["loss", "loss_by_position", "targets_by_position"]
        assert one == {"data": str(path)} | {key: alone[f"val_{key}"] for key in keys}
        assert re.search(rf"{re.escape(path.name)}'?: loss {one['loss']:.4f} \| ", console)
    counts = np.array([one["targets_by_position"] for one in together["val_sets"]])
    assert counts.sum(0).tolist() == together["val_targets_by_position"]
    mean = np.average([one["loss"] for one in together["val_sets"]], weights=counts.sum(1))
    assert together["val_loss"] == pytest.approx(mean, rel=1e-6)


def test_a_resume_keeps_the_sets_and_no_set_may_be_trained_on(tmp_path):
    a, b, c, d = texts(tmp_path, 99, 99, 99, 99)
    flags = f"{TINY} --data {a} --val-data {b} {c} --val-data {d} --steps 2"
    train(f"{flags} --stop-after 1 --out {tmp_path}/run")
    train(f"--out {tmp_path}/run --resume")
    names = [one["data"] for one in read_log(tmp_path / "run")[-1]["val_sets"]]
    assert names == [f"{b} and 1 more", str(d)]
    assert "same file" in refused(f"{flags} --data {d}")


@pytest.mark.parametrize("decay", [0, 1, 4, 30])
def test_the_level_rate_and_its_descent(text, tmp_path, decay):
    flags = f"{TINY} --data {text} --steps 12 --warmup 2 --lr 0.01 --min-lr 0.002"
    train(f"{flags} --decay-steps {decay} --out {tmp_path}")
    decay = min(decay, 10)  # the steps after the warm-up
    rest = [0.002 + 0.008 * (min(1, (12 - s) / decay) if decay else 1) for s in range(3, 13)]
    assert [step["lr"] for step in read_log(tmp_path)] == pytest.approx([0.005, 0.01, *rest])


def test_a_finished_run_at_a_level_rate_goes_on_as_if_unbroken(text, tmp_path):
    flags = f"{TINY} --data {text} --warmup 1 --decay-steps 0 --betas 0.8,0.99"
    train(f"{flags} --steps 6 --out {tmp_path}/whole")
    train(f"{flags} --steps 3 --out {tmp_path}/parts")
    assert "learning rate" not in train(f"--steps 6 --out {tmp_path}/parts --resume").stdout
    assert digest(tmp_path / "whole") == digest(tmp_path / "parts")


def test_the_betas_reach_the_optimizer(text, tmp_path):
    """After one step, the moments are (1 - beta1) g and (1 - beta2) g^2."""
    train(f"{TINY} --data {text} --steps 1 --betas 0.5,0.99 --out {tmp_path}")
    mean, variance = (
        np.frombuffer((tmp_path / f"latest/adamw.{name}").read_bytes()[-64:], "<f4")
        for name in ("mean", "variance")
    )
    assert variance / mean**2 == pytest.approx(0.01 / 0.25, rel=1e-4)


@pytest.mark.parametrize(
    "epochs, batch, steps", [(1, 1, 10), (1.1, 1, 11), (0.01, 1, 1), (2, 3, 7)]
)
def test_epochs(tmp_path, epochs, batch, steps):
    data = repeated("--data", texts(tmp_path, 8 * 4 + 1, 8 * 6 + 5))
    train(f"{TINY} {data} --epochs {epochs} --batch {batch} --out {tmp_path}/a")
    train(f"{TINY} {data} --steps {steps} --batch {batch} --out {tmp_path}/b")
    assert digest(tmp_path / "a") == digest(tmp_path / "b")


def test_steps_and_epochs_replace_each_other_on_a_resume(tmp_path):
    out = f"--out {tmp_path}/run --resume"
    train(f"{TINY} --data {texts(tmp_path, 8 * 4 + 1)[0]} --epochs 1 --stop-after 2 {out}")
    for flags, steps in [("", 4), ("--steps 5", 5), ("--epochs 2 --stop-after 6", 6), ("", 8)]:
        train(f"{out} {flags}")
        assert len(read_log(tmp_path / "run")) == steps


@pytest.mark.parametrize(
    "flags",
    [
        "--betas 0.9",
        "--betas 0.9,0.99999999",
        "--betas=-0.1,0.9",
        "--betas 0.9,nan",
        "--betas 0.9,0.9,0.9",
    ]
    + ["--epochs 0", "--epochs 1 --steps 2", "--epochs 1e9", "--decay-steps=-1"],
)
def test_bad_schedules(text, flags):
    assert re.match(r"--[\w-]+", flags)[0] in refused(f"{TINY} --data {text} {flags}")
