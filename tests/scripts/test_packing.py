"""data/prepare.py with --pack, and its validation split."""

import json
import random
import struct
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from bytewise import write_bytewise
from chats import QWEN_TOKENS, chat, stored, write_model
from corpora import tokens
from harness import SMALL, read_log, refused, train

from context_tools import packing, shards

DOC = 255


def write_texts(texts):
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))


def texts_in(stream):
    plain = bytes(max(token, ~token) for token in stream)
    return [text.decode() for text in plain.split(bytes([DOC])) if text]


def test_a_long_text_goes_on_and_only_its_true_end_is_a_target(run, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 11)
    write_texts(["abcdefghijklmnopq", "xyz", "0123456"])
    assert "--seq-len 8 " in run("a.jsonl --pack 8 --val-fraction 0")
    marks = {"^": DOC, "_": ~DOC}  # the document token as a target, and as none
    runs = "_abcdefg _hijklmn _opq^xyz ^0123456 ^_______"
    assert stored() == [marks.get(c, ord(c)) for c in runs if c != " "]
    assert [len(np.load(path)) for path in sorted(Path("out/train").iterdir())] == [16, 16, 8]


@pytest.mark.parametrize("pool", [50, 1 << 14])
@pytest.mark.parametrize(("shortest", "longest"), [(1, 60), (20, 200), (100, 3000)])
def test_runs_are_full_and_lose_nothing(run, monkeypatch, pool, shortest, longest):
    monkeypatch.setattr(packing, "POOL", pool)
    rng = random.Random(longest)
    texts = ["".join(rng.choices("abc", k=rng.randint(shortest, longest))) for _ in range(600)]
    write_texts(texts)
    output = run("a.jsonl --pack 256 --val-fraction 0")
    stream, pieces = stored(), [t[i : i + 255] for t in texts for i in range(0, len(t), 255)]
    assert Counter(texts_in(stream)) == Counter(pieces)
    assert {*stream[::256]} <= {DOC, ~DOC} and stream.count(DOC) == len(texts)
    fill = sum(len(piece) + 1 for piece in pieces) / (len(stream) - 256)
    assert f"runs are {fill:.1%} full" in output and fill > (0.98 if pool > 50 else 0.9)


@pytest.mark.parametrize("flags", ["", "--pack 64"])
@pytest.mark.parametrize(("fraction", "held_out"), [(0.25, 100), (0.1, 40), (1e-9, 1)])
def test_validation_draws_whole_texts_from_everywhere(run, monkeypatch, flags, fraction, held_out):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 500)
    monkeypatch.setattr(shards, "COPY_TOKENS", 33)
    write_texts(texts := [f"text {i:04}" for i in range(400)])
    run(f"a.jsonl --val-fraction {fraction} {flags}")
    kept, held = (texts_in((stored if flags else tokens)(f"out/{s}")) for s in ("train", "val"))
    assert sorted(kept + held) == texts and len(held) == held_out
    if held_out > 1:  # train measures only the first windows, so those too must be a fair sample
        assert {texts.index(text) // 100 for text in held[:20]} == {0, 1, 2, 3}


def test_the_first_packed_runs_of_validation_are_a_fair_sample(run):
    write_texts([f"{n:09}" for n in range(9000)] + [f"{n:L>300}" for n in range(100)])
    run("a.jsonl --val-fraction 0.2 --pack 64")
    assert 0.1 < stored("out/val")[: 30 * 64].count(ord("L")) / (30 * 64) < 0.45


@pytest.mark.parametrize("heavy", [0, 3000])
def test_copies_of_a_record_go_to_one_side(run, heavy):
    write_texts([f"text {i:04}" for i in range(400)] * 3 + ["the same!"] * heavy)
    run("a.jsonl --val-fraction 0.05")
    kept, held = (Counter(texts_in(tokens(f"out/{split}"))) for split in ("train", "val"))
    assert not kept.keys() & held.keys() and {*held.values()} == {3}
    assert len(held) == (1200 + heavy) // 60


def test_copies_of_a_long_text_all_lose_the_same_end(run):
    write_texts(["a" * 899 + "A" * 100] * 4)
    run("a.jsonl --val-fraction 0.1")
    assert texts_in(tokens()) == ["a" * 899] * 4 and texts_in(tokens("out/val")) == ["A" * 100] * 4


def test_copies_of_a_single_record_leave_nothing_to_hold_out(run):
    write_texts(["the same"] * 50)
    output = run("a.jsonl")
    assert "nothing is held out" in output and "--val-data" not in output


@pytest.mark.parametrize(
    ("packs", "length"), [((64, 128), 1024), ((48, 64), 1152), ((64, 2048), 2048)]
)
def test_the_trainers_default_length_suits_all_runs(run, text, packs, length):
    for name, pack in zip("ab", packs, strict=True):
        run(f"{text} --pack {pack} --val-fraction 0 --out {name}")
    train(f"--data a/train --val-data b/train --val-windows 1 {SMALL} --steps 1 --out run")
    assert read_log("run")[0]["tokens"] == length


def test_validation_takes_the_ends_of_long_texts(run):
    write_texts(texts := [letter * 899 + letter.upper() * 100 for letter in "abcd"])
    run("a.jsonl --val-fraction 0.1")
    assert texts_in(tokens()) == [text[:899] for text in texts]
    assert sorted(texts_in(tokens("out/val"))) == [text[899:] for text in texts]


@pytest.mark.parametrize(("size", "dtype"), [(3, "<i2"), (32600, "<i4")])
def test_the_header_has_the_tokenizer(run, size, dtype):
    write_bytewise("model", [*QWEN_TOKENS, *(f"<{i}>" for i in range(3, size))], bos=False)
    Path("a.txt").write_text(f"text<{size - 1}>")
    run("a.txt --tokenizer model --val-fraction 0 --out plain")
    run("a.txt --tokenizer model --val-fraction 0 --pack 1k")
    origin = struct.unpack_from("<2iQ", Path("plain/train/000000.bin").read_bytes(), 16)
    path = Path("out/train/000000.npy")
    assert b"} # vocb %d %d %016x 1024 " % origin in path.read_bytes()[:1024]
    body = tokens("plain/train")
    assert np.load(path).dtype == dtype and stored()[1 : len(body)] == body[1:]


def test_the_trainer_reads_what_was_packed(run):
    write_model("model", "qwen2")
    Path("a.jsonl").write_text("\n".join(json.dumps(chat(f"is it {n}?", "yes")) for n in range(9)))
    run("a.jsonl --tokenizer model --val-fraction 0 --pack 128")
    flags, share = f"--data out/train {SMALL} --steps 1", np.mean(np.array(stored()) >= 0)
    assert f"{share:.1%} are targets" in train(f"{flags} --seq-len 256").stdout
    assert "packed in runs of 128" in refused(f"{flags} --seq-len 192")


def test_padding_is_not_taken_for_labels(run):
    write_model("t", "qwen2")
    Path("a.txt").write_text("some text")
    run("a.txt --tokenizer t --doc-token 0 --pack 16 --val-fraction 0")
    assert {token for token in stored() if token < 0} == {-1}
    train(f"--data out/train {SMALL} --seq-len 16 --steps 1")
