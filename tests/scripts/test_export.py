"""scripts/export."""

import errno
import json
import os
import shlex
import signal
import sys
from pathlib import Path

import numpy as np
import pytest
from bytewise import write_bytewise
from chats import QWEN_TOKENS
from folders import names
from harness import ENV, REFERENCE, ROOT, error_line, read_log, script, train, write_text
from lora import (
    BRIEF,
    DAMAGE,
    OTHER_MATHS,
    SETTINGS,
    WEIGHTS,
    make_halves,
    merged,
    val_loss,
    write_adapter,
    write_almost_the_base,
)
from models import CONFIG, EMBEDDING, make_tensors, write_model
from safetensors import deserialize
from safetensors.numpy import load_file

from context_tools import export as tool

TUNE = f"--init base --data text.txt --val-data val.txt {BRIEF} --steps 2 --lr 1e-2 --out run"
EXPORT = [sys.executable, ROOT / "scripts/export"]


@pytest.fixture(autouse=True)
def export(tmp_path, monkeypatch, capsys):
    """Runs the tool inside this process. If it fails, it must leave nothing behind."""
    monkeypatch.chdir(tmp_path)
    write_text("text.txt", 2000)
    write_text("val.txt", 100, seed=1)
    write_model(Path("base"))

    def export(flags, status=0):
        monkeypatch.setattr(sys, "argv", ["export", "--out", "served", *shlex.split(flags)])
        if status == 0:
            return tool.main()
        before = sorted(tmp_path.rglob("*"))
        with pytest.raises(SystemExit) as stopped:
            tool.main()
        assert stopped.value.code == status and sorted(tmp_path.rglob("*")) == before
        return error_line(capsys.readouterr().err)

    return export


def read(name):
    return json.loads(Path("served", name).read_text())


def assert_trained_loss(data="val.txt"):
    found = val_loss("served", data, "evaluation")
    assert found == pytest.approx(read_log("run")[-1]["val_loss"], abs=2e-5)


def bf16_bits():
    tensors = dict(deserialize(Path("served/model.safetensors").read_bytes()))
    assert {x["dtype"] for x in tensors.values()} == {"BF16"}
    return {k: np.frombuffer(x["data"], np.uint16).reshape(x["shape"]) for k, x in tensors.items()}


def rounded(values):
    """To the nearest bf16, and ties to even."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def test_a_run_gives_its_latest_model_in_bf16_with_no_optimizer(export):
    train(f"{TUNE} --save-every 1 --steps 10")  # as a text, step-9 would come last
    export("run")
    assert names(Path("served")) == ["config.json", "model.safetensors"]
    assert read("config.json")["dtype"] == read("config.json")["torch_dtype"] == "bfloat16"
    want = {k: rounded(x) for k, x in load_file("run/latest/model.safetensors").items()}
    np.testing.assert_equal(bf16_bits(), want)
    export("run/step-9 --out earlier --dtype fp32")
    want = load_file("run/step-9/model.safetensors")
    np.testing.assert_equal(load_file("earlier/model.safetensors"), want)


def test_it_rounds_once_from_a_sum_in_fp32(export):
    """Multiples of 2^-9 keep every sum exact in fp32, but neither of its terms fits a bf16."""
    halves = {k: np.round(x * 512) / 512 for k, x in make_halves().items()}
    tensors = {k: x + 3 * 2**-12 for k, x in make_tensors().items()}
    write_adapter("adapter", write_model(Path("fine"), tensors=tensors), halves)
    export("adapter")
    want = {k: rounded(x) for k, x in merged(tensors, halves, 2).items()}
    np.testing.assert_equal(bf16_bits(), want)


@pytest.mark.parametrize(
    "flags",
    [
        "--lora 3 --lora-alpha 5",
        f"--init {REFERENCE}/qwen2 --lora 8 --rope-scaling yarn:4",
        f"--init {REFERENCE}/qwen3 --lora 8 --lora-embeddings yes",
        f"--init {REFERENCE}/qwen3 --rope-scaling linear:2",
    ],
    ids=["tied", "tied with yarn", "untied", "whole"],
)
def test_fp32_gives_the_loss_of_the_run(export, flags):
    train(f"{TUNE} {flags}")
    export("run --dtype fp32")
    assert names(Path("served")) == ["config.json", "model.safetensors"]
    assert_trained_loss()


@pytest.mark.parametrize("tied", [True, False])
def test_a_grown_vocabulary_comes_with_its_tokenizer(export, run, tied):
    config = CONFIG | {"vocab_size": 257, "tie_word_embeddings": tied}
    write_model(Path("narrow"), config, make_tensors(config))
    write_bytewise("narrow", QWEN_TOKENS[:1], False, eos_token=QWEN_TOKENS[0])
    write_bytewise("wide", QWEN_TOKENS, False, eos_token=QWEN_TOKENS[0])
    Path("a.jsonl").write_text('{"text": "<|im_start|>the ring<|im_end|> passes keys"}\n' * 40)
    Path("b.jsonl").write_text('{"text": "<|im_start|>and values<|im_end|> too"}\n' * 10)
    run("a.jsonl --tokenizer wide --val-fraction 0")
    run("b.jsonl --tokenizer wide --val-fraction 0 --out val")
    data = f"--data out/train --val-data val/train {BRIEF}"
    train(f"--init narrow {data} --lora 8 --steps 2 --lr 1e-2 --out run")
    assert "vocabulary" in export("run --adapter", 2)
    export("run --dtype fp32")
    assert read("config.json")["vocab_size"] == 259
    assert [token["content"] for token in read("tokenizer.json")["added_tokens"]] == QWEN_TOKENS
    assert_trained_loss("val/train")


def test_an_adapter_of_peft_gets_the_tokenizer_of_its_base(export):
    write_bytewise("base", chat_template="{{ messages }}")
    Path("base/generation_config.json").write_text('{"eos_token_id": 257}')
    halves = make_halves(["q_proj", "down_proj"])
    write_adapter("adapter", "someone/some-model", halves, use_rslora=True)
    assert "hf download someone/some-model" in export("adapter", 2)
    export("adapter --base base --dtype fp32")
    assert names(Path("served")) == names(Path("base"))
    assert read("generation_config.json") == {"eos_token_id": 257}
    found = load_file("served/model.safetensors")
    for name, want in merged(make_tensors(), halves, 16 / 8**0.5).items():
        np.testing.assert_allclose(found[name], want, atol=1e-6)


def test_an_adapter_beside_the_weights_is_merged_and_left_out(export):
    write_adapter("base", "someone/some-model")
    export("base --dtype fp32")
    assert names(Path("served")) == ["config.json", "model.safetensors"]
    found = load_file("served/model.safetensors")
    for name, want in merged(make_tensors(), make_halves(), 2).items():
        np.testing.assert_allclose(found[name], want, atol=1e-6)


@pytest.mark.parametrize("size", [70_000, 20_000])
def test_several_files_have_an_index(export, size):
    """The embedding has 66,304 bytes, so it exceeds the smaller size in a file of its own."""
    export(f"base --dtype fp32 --file-size {size / 1e9}")
    index, found = read("model.safetensors.index.json"), {}
    files = sorted(Path("served").glob("*.safetensors"))
    for file in files:
        part = load_file(file)
        assert file.stat().st_size <= size or list(part) == [EMBEDDING]
        assert {index["weight_map"][name] for name in part} == {file.name}
        found |= part
    np.testing.assert_equal(found, make_tensors())
    assert index["weight_map"].keys() == found.keys() and len(files) > 2
    assert index["metadata"]["total_size"] == sum(x.nbytes for x in found.values())


def test_the_adapter_alone(export):
    train(f"{TUNE} --lora 8 --lora-embeddings yes")
    export("run --adapter")
    files = set(names(Path("served")))
    assert {SETTINGS, WEIGHTS} <= files and not {"config.json", "adamw.mean"} & files
    assert_trained_loss()


def test_an_adapter_cannot_carry_another_rope(export):
    train(f"{TUNE} --lora 8 --rope-theta 50000")
    assert "RoPE" in export("run --adapter", 2)
    train(f"{TUNE} --init run/latest --out second")  # which itself changes nothing
    assert "RoPE" in export("second --adapter", 2)


def test_a_base_that_moves_or_is_another(export):
    train(f"{TUNE} --lora 8")
    Path("base").rename("moved")
    assert "--base" in export("run", 2)
    write_almost_the_base("base")
    for flags in ("run", "run --base base", "run --adapter --base base"):
        assert "another model" in export(flags, 2)
    export("run --base moved --dtype fp32")
    assert_trained_loss()


@pytest.mark.parametrize(
    "flags, word",
    [
        ("nowhere", "nowhere"),
        ("text.txt", "text.txt"),
        ("base --adapter", "--adapter"),
        ("base --base base", "--base"),
        ("base --file-size 0", "--file-size"),
        ("base --file-size nan", "--file-size"),
        ("base --dtype fp8", "--dtype"),
        ("base --out base", "empty"),
        ("base --out text.txt", "empty"),
        ("base --out text.txt/inside", "--out"),
    ],
)
def test_bad_flags(export, flags, word):
    assert word in export(flags, 2)


def test_the_script_fills_an_empty_folder_but_no_other():
    Path("served").mkdir()
    assert "served" in script([*EXPORT, "base", "--out", "served"], 0, timeout=60)
    assert "empty" in script([*EXPORT, "base", "--out", "served"], 2, timeout=60)
    assert bf16_bits().keys() == make_tensors().keys()


@pytest.mark.parametrize("key, value", OTHER_MATHS, ids=str)
def test_other_maths_is_refused_by_name(export, key, value):
    write_adapter("adapter", "base", **{key: value})
    assert key in export("adapter", 2)


@pytest.mark.parametrize("damage, word", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_adapter(export, damage, word):
    damage(write_adapter("adapter", "base"))
    assert word in export("adapter", 2)


@pytest.mark.parametrize("flags, name", [("", "model.safetensors"), ("--lora 8", WEIGHTS)])
def test_a_damaged_checkpoint(export, flags, name):
    train(f"{TUNE} {flags}")
    path = Path("run/latest", name)
    data = path.read_bytes()
    for damaged in (data[:-4] + bytes([data[-4] ^ 1]) + data[-3:], data[:-1], data[:5], b""):
        path.write_bytes(damaged)
        assert name in export("run", 2)


def test_an_adapter_whose_record_of_its_config_is_damaged(export):
    """One digit changes, so the file still parses, but it describes another model."""
    train(f"{TUNE} --lora 8")
    path = Path("run/latest/trained.json")
    text = path.read_text()
    path.write_text(text.replace("10000.0", "30000.0"))
    assert path.read_text() != text and path.name in export("run", 2)
    path.unlink()
    assert path.name in export("run", 2)


def test_a_full_disk_leaves_nothing(export, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    assert os.strerror(errno.ENOSPC) in export("base", 1)


def test_sigterm_leaves_nothing(disturbed):
    before = sorted(Path().rglob("*"))
    env = ENV | disturbed | {"DISTURB": "signal", "DISTURB_SIGNAL": str(signal.SIGTERM.value)}
    env |= {"DISTURB_PATH": "model-00002", "DISTURB_AFTER": "1"}
    argv = [*EXPORT, "base", "--out", "served", "--file-size", 5e-5]
    assert "interrupted" in error_line(script(argv, 1, env=env, timeout=60))
    assert sorted(Path().rglob("*")) == before
