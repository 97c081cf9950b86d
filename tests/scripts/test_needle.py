"""scripts/needle."""

import json
import random
import shutil
import sys

import numpy as np
import pytest
from bytewise import BOS, write_bytewise
from harness import BUILD, ENV, MPIRUN, ROOT, error_line, script, train
from models import write_model

from context_tools import needle
from context_tools.encoders import Encoder

TRAIN = [BUILD / "cpu/train"]


def mapped(model, text, out, flags="--lengths 96,128 --depths 3", command=TRAIN, status=0):
    argv = [sys.executable, ROOT / "scripts/needle", model, "--text", text, "--out", out]
    output = script([*argv, *flags.split(), "--", *command], status, env=ENV)
    return error_line(output) if status else json.loads((out / "needle.json").read_text())


@pytest.fixture(scope="module")
def recaller(text, tmp_path_factory):
    """A model of bytes that was trained on the task, with other keys and depths."""
    folder, rng, hay = tmp_path_factory.mktemp("recall"), random.Random(1), [*text.read_bytes()]
    windows = [
        needle.window(Encoder(None), hay, 80, rng.random(), rng.randrange(10_000, 100_000))
        for _ in range(16001)
    ]
    np.save(folder / "task.npy", np.concatenate(windows))
    model = "--layers 2 --dim 64 --heads 4 --ffn 16 --seq-len 80 --threads 1 --lr 1e-3"
    schedule = "--batch 8 --steps 2000 --decay-steps 500"
    train(f"{model} --data {folder}/task.npy {schedule} --out {folder}/run")
    return folder / "run/latest"


def test_a_model_finds_the_key_unless_its_attention_is_cut_off(recaller, text, tmp_path):
    flags = "--lengths 80 --depths 3"
    *found, control = mapped(recaller, text, tmp_path / "a", flags)
    assert [cell["depth"] for cell in (*found, control)] == [0, 0.5, 1, None]
    assert max(cell["loss"] for cell in found) < 0.5 and control["loss"] > 2
    assert "no key" in (tmp_path / "a/needle.svg").read_text()
    assert sorted(path.name for path in (tmp_path / "a").iterdir()) == ["needle.json", "needle.svg"]

    split = [*MPIRUN, "-np", "3", *TRAIN, "--layout", "striped"]
    again = mapped(recaller, text, tmp_path / "a", flags, split)
    assert [c["loss"] for c in again] == pytest.approx(
        [c["loss"] for c in (*found, control)], abs=1e-4
    )

    cut = shutil.copytree(recaller, tmp_path / "cut")
    config = json.loads((cut / "config.json").read_text())
    (cut / "config.json").write_text(
        json.dumps(config | {"model_type": "mistral", "sliding_window": 16})
    )
    assert min(cell["loss"] for cell in mapped(cut, text, tmp_path / "b", flags)) > 2


@pytest.mark.parametrize("merges", [(), [("2", "3"), ("i", "s")]])
@pytest.mark.parametrize("depth", [0, 0.3, 1, None])
def test_only_the_last_key_is_a_target(tmp_path, merges, depth):
    write_bytewise(tmp_path / "model", merges=merges)
    (tmp_path / "model/config.json").write_text("{}")
    encoder = needle.encoder_of(tmp_path / "model")
    tokens = needle.window(encoder, encoder.encode(["x" * 300])[0], 200, depth, 12345).tolist()
    assert len(tokens) == 200 and tokens[0] == ~BOS
    assert encoder.decode([t for t in tokens if t >= 0]) == "12345"
    before, *rest = encoder.decode([max(t, ~t) for t in tokens[1:]]).split(needle.LEAD + "12345")
    assert len(rest) == (1 if depth is None else 2) and rest[-1] == ""
    assert before.count("x") == round(
        ("".join([before, *rest]).count("x")) * (1 if depth is None else depth)
    )


def test_a_model_with_a_tokenizer_and_a_text_as_windows_saves_it(text, tmp_path):
    write_bytewise(tmp_path / "tokenizer")
    model = write_model(tmp_path / "model")
    shutil.copytree(tmp_path / "tokenizer", model, dirs_exist_ok=True)
    cells = mapped(model, text, tmp_path / "a")
    assert [cell["length"] for cell in cells] == [96] * 4 + [128] * 4
    (tmp_path / "saved.txt").write_bytes(text.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert mapped(model, tmp_path / "saved.txt", tmp_path / "b") == cells


@pytest.mark.parametrize(
    "flags, command, words",
    [
        ("--lengths 96,32k", TRAIN, "has 20000 tokens, too few for 32768"),
        ("--lengths 20", TRAIN, "give 68 or more"),
        ("--lengths 4q", TRAIN, "--lengths"),
        ("--lengths 96 --keys 0", TRAIN, "--keys"),
        ("--lengths 96", ["./no-such-train"], "no-such-train"),
        ("--lengths 96", [*TRAIN, "--dp", "2"], "--dp 2"),
    ],
)
def test_refusals(text, tmp_path, flags, command, words):
    train(f"--data {text} --layers 1 --seq-len 8 --steps 1 --out {tmp_path}/run")
    assert words in mapped(tmp_path / "run/latest", text, tmp_path / "out", flags, command, 2)


def test_a_model_of_token_ids_needs_its_tokenizer(text, tmp_path):
    model = write_model(tmp_path / "model")
    assert "no tokenizer.json" in mapped(model, text, tmp_path / "out", status=2)
    assert "RUN/latest" in mapped(tmp_path, text, tmp_path / "out", status=2)


def test_a_key_that_takes_the_space_before_it():
    class Joining(Encoder):
        def encode(self, texts):
            return super().encode([text.replace(" 1", "#") for text in texts])

    tokens = needle.window(Joining(None), [120] * 99, 99, 0.5, 12345)
    assert bytes(tokens[tokens >= 0].tolist()) == b"#2345"
