"""A tokenizer's way from the text, through the shards and train, into a checkpoint."""

import json
import random
import shlex
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from bytewise import BOS, EOS, LLAMA3, USER, write_bytewise
from corpora import tokens, write_tokenizer
from harness import SMALL, refused, train
from models import CONFIG, STILL, write_model

from context_tools import pieces

pytestmark = pytest.mark.usefixtures("run")  # which also moves to a scratch folder


@pytest.fixture
def prepared(run):
    """Prepares documents in a folder, and returns their tokens."""

    def prepared(docs, flags="--tokenizer t", out="out"):
        Path("a.jsonl").write_text("".join(json.dumps({"text": doc}) + "\n" for doc in docs))
        prepared.output = run(f"a.jsonl --val-fraction 0 {flags} --out {out}")
        return tokens(f"{out}/train")

    return prepared


def load(path):
    return json.loads(Path(path).read_text())


def rewrite(path, change):
    value = load(path)
    change(value)
    Path(path).write_text(json.dumps(value))


# ---- Tokens ----

WORDS = ["the", "ring", "aaaaaaa", "1234567", "cafe\u0301", "\u09ac\u09be\u09dc\u09bf", "\u6587"]
GAPS = [" ", " ", "  ", "\n", "\n\n", " \n", ", ", ".", "\t", ""]
MERGES = [("t", "h"), ("th", "e"), (" ", "the"), ("a", "a"), ("aa", "aa"), ("\n", "\n"), (" ", " ")]
MERGES += [("1", "2"), ("4", "5"), ("g", "t"), (".", "\n"), ("e", "r")]


@pytest.mark.parametrize("style", ["llama3", "llama2"])
def test_documents_have_the_tokenizers_own_ids(prepared, monkeypatch, style):
    monkeypatch.setattr(pieces, "PIECE_CHARS", 97)
    monkeypatch.setattr(pieces, "BATCH_CHARS", 1000)
    if style == "llama3":
        write_bytewise("t", merges=MERGES)
        words, before, after = [*WORDS, "<|user|>"], [BOS], [EOS]
    else:
        write_tokenizer("t/tokenizer.json")
        words, before, after = [*WORDS[:4], "<user>"], [0], []
    rng, docs = random.Random(0), []
    for _ in range(150):
        gaps = rng.choice([GAPS, [""], ["\n"]])  # the second leaves no good place to cut
        docs += ["".join(rng.choice(words) + rng.choice(gaps) for _ in range(rng.randint(1, 200)))]
    whole = tokenizers.Tokenizer.from_file("t/tokenizer.json")
    whole = whole.compile() if hasattr(whole, "compile") else whole
    ids = [whole.encode(doc, add_special_tokens=False).ids for doc in docs]
    assert prepared(docs) == [token for doc in ids for token in (*before, *doc, *after)]


@pytest.mark.parametrize(
    ("file", "content", "end"),
    [
        ("none", {}, [EOS]),
        ("tokenizer_config.json", {"eos_token": "<|user|>"}, [USER]),
        ("tokenizer_config.json", {"eos_token": LLAMA3[0]}, []),
        ("special_tokens_map.json", {"eos_token": {"content": "<|user|>"}}, [USER]),
        ("config.json", {"eos_token_id": [USER, EOS]}, [USER]),
    ],
)
def test_a_document_is_bos_text_eos(prepared, file, content, end):
    (write_bytewise("t") / file).write_text(json.dumps(content), "utf-8-sig")
    assert prepared(["ab", "c"]) == [BOS, *b"ab", *end, BOS, *b"c", *end]


def test_no_eos_without_a_bos_or_a_name_for_it(prepared):
    write_bytewise("t", ["<s>", "</s>"], bos=False, eos_token="</s>")
    assert prepared(["a"]) == [BOS, *b"a"]
    write_bytewise("u", ["<start>", "<stop>"])
    assert prepared(["a"], "--tokenizer u", "unnamed") == [BOS, *b"a"]
    assert "names no EOS" in prepared.output


A, B = b"ab"


@pytest.mark.parametrize(
    ("text", "flags", "expected"),
    [
        ("<s>a</s>", "", [BOS, A, EOS]),
        ("a<s>b", "", [BOS, A, EOS, BOS, B, EOS]),
        ("<s><s>a</s><s>b<s>", "", [BOS, A, EOS, BOS, B, EOS]),
        ("a</s>b<u>", "", [BOS, A, EOS, B, USER, EOS]),
        ("a</s>b</s>", "--doc-token </s>", [EOS, A, EOS, B]),
        ("<s>a<u></s>", "--literal", [BOS, *b"<s>a<u></s>", EOS]),
    ],
)
def test_spelled_tokens_are_never_doubled(prepared, text, flags, expected):
    write_bytewise("t", ["<s>", "</s>", "<u>"])
    assert prepared([text, text], f"--tokenizer t {flags}") == 2 * expected
    assert f"documents: {2 * expected.count(expected[0])}," in prepared.output


# ---- Data and model belong together ----

DOCS = ["the ring passes keys and values"] * 5


def model_with(name, **options):
    return write_bytewise(write_model(Path(name)), **options)


def as_released(shard, vocab):
    """Such shards recorded only the vocabulary's size."""
    with open(shard, "r+b") as file:
        file.seek(16)
        file.write(struct.pack("<i12x", vocab))


def test_another_vocabulary_is_refused_wherever_it_is(prepared):
    model_with("it's a model"), write_bytewise("other", shift=7)
    write_bytewise("swapped", [LLAMA3[1], LLAMA3[0], LLAMA3[2]])
    model = shlex.quote("it's a model")
    prepared(DOCS, f"--tokenizer {model}", "own")
    prepared(DOCS, f"--tokenizer {model} --doc-token {USER}", "marks")
    for name in ("other", "swapped", "bytes"):
        prepared(DOCS, f"--tokenizer {name}", f"{name}-shards")
        shutil.rmtree(f"{name}-shards/.tokenizer", ignore_errors=True)  # the headers are enough
        line = refused(
            f"--init {model} --data {name}-shards/train {STILL}", ranks=1 + (name == "other")
        )
        assert shlex.split(line.split("`")[1])[2:4] == ["--tokenizer", "it's a model"]
    for other in ("other-shards/train", "marks/train", "bytes-shards/train", "a.txt"):
        Path("a.txt").write_text(DOCS[0] * 5)
        assert other in refused(f"--data own/train --val-data {other} {STILL}")
    assert "mixes tokenizers" in refused(f"--data own/train other-shards/train {STILL}")
    np.save("bare.npy", np.arange(99))
    flags = f"--init {model} --data bare.npy --val-data other-shards/train {STILL}"
    assert "--val-data other-shards" in refused(flags)


def test_a_chat_model_takes_its_base_models_shards(prepared):
    write_bytewise("base", LLAMA3[:2])
    chat = model_with("chat", eos_token="<|user|>", chat_template="{{ messages }}")
    rewrite(chat / "tokenizer.json", lambda t: t["added_tokens"].pop(1))  # no longer marked
    prepared(DOCS, "--tokenizer base", "a"), prepared(DOCS, "--tokenizer chat", "b")
    prepared(DOCS, "--tokenizer chat", "c")
    flags = f"--init chat --data a/train b/train --val-data c/train {STILL}"
    assert "notice" not in train(f"{flags} --doc-token {BOS}").stdout
    assert "notice: --doc-token is 5, but" in train(f"{flags} --doc-token 5").stdout
    (chat / "tokenizer.json").rename(chat / "tokenizer.model")
    assert "--init has no readable tokenizer.json" in train(flags).stdout


@pytest.mark.parametrize("kind", ["BPE", "Unigram"])
def test_both_languages_compute_one_fingerprint(prepared, kind):
    names = ["<s>", "<unk>", "a", "\0", "\\u0000", "\u6587\U0001f600", "eight888", "a" * 17, "<>"]
    vocab = {"BPE": {n: i for i, n in enumerate(names)}, "Unigram": [[n, -1.0] for n in names]}
    model = {"type": kind, "vocab": vocab[kind]} | ({"merges": []} if kind == "BPE" else {})
    path = write_model(Path("t")) / "tokenizer.json"
    path.write_text(json.dumps({"version": "1.0", "added_tokens": [], "model": model}))
    prepared(["a" * 15] * 9)
    assert "notice" not in train(f"--init t --data out/train {STILL}").stdout
    path.write_text(path.read_text().replace("eight888", "eight889"))
    assert "another tokenizer" in refused(f"--init t --data out/train {STILL}")


def test_shards_with_no_fingerprint_open_with_a_notice(prepared):
    model_with("t"), prepared(DOCS), prepared(DOCS, out="new")
    as_released("out/train/000000.bin", 259)
    assert "notice" not in train(f"--init t --data out/train new/train {STILL}").stdout
    assert "have no fingerprint" in train(f"--init t --data out/train {STILL}").stdout


# ---- Exports ----


def test_all_that_a_tokenizer_loads_comes_along(prepared):
    model = model_with("t")
    (model / "additional_chat_templates").mkdir()
    names = ["additional_chat_templates/tool_use.jinja", "tekken.json", "tokenizer.model.v3"]
    names += ["tokenization_own.py", "vocab.txt", "tokenizer.4.0.json"]
    for name in names:
        (model / name).write_text(name)
    prepared(DOCS)
    for flags, out in (("--init t", Path("tuned")), (SMALL, Path("new"))):
        flags += f" --data out/train --out {out} {STILL} --steps 3 --save-every 1 --keep 1 --resume"
        train(f"{flags} --stop-after 2")
        assert [path.name for path in out.glob("step-*")] == ["step-2"]
        assert [(out / "latest" / name).read_text() for name in names] == names
    (out / "latest" / names[0]).write_text("damaged")
    assert f"{names[0]} is damaged" in refused(flags)


def test_no_stale_length_remains(prepared):
    stale = {"max_sequence_length": 16, "n_positions": 64}
    stale["transformers_weights"] = "model.safetensors"
    model = write_bytewise(write_model(Path("t"), CONFIG | stale), merges=[("a", "b")])
    for name in ("config.json", "tokenizer.json"):
        (model / name).write_text((model / name).read_text(), "utf-8-sig")
    prepared(DOCS)
    description = json.loads((model / "tokenizer.json").read_bytes())
    description["model"]["vocab"]["<x>"] = 7  # an unused token, beside one that is named as a limit
    description["other"] = {"max_length": 7}
    description["truncation"] = {"direction": "Right", "max_length": 16, "stride": 0}
    files = {
        "tokenizer.json": description,
        "tokenizer_config.json": {"model_max_length": 10**30, "max_length": 8, "a": '"max_len": 1'},
        "generation_config.json": {"max_length": 16.0, "max_new_tokens": 5},
    }
    for name, content in files.items():
        (model / name).write_text(json.dumps(content, indent=1), "utf-8-sig")
    train(f"--init t --data out/train --out run {STILL}")
    description["truncation"]["max_length"] = 32
    files["tokenizer_config.json"]["max_length"] = files["generation_config.json"]["max_length"] = (
        32
    )
    assert {name: load(f"run/latest/{name}") for name in files} == files
    config = load("run/latest/config.json")
    assert [config.get(key) for key in stale] == [32, 64, None]


@pytest.mark.parametrize(
    ("options", "eos"),
    [
        ({}, EOS),
        ({"specials": ["<|endoftext|>"], "bos": False}, BOS),
        ({"bos": False, "eos_token": "<|user|>", "model_max_length": 8}, [USER, BOS]),
    ],
)
def test_a_new_model_gets_the_tokenizer_of_its_shards(prepared, options, eos):
    source = load(write_bytewise("t", **options) / "tokenizer.json")
    prepared(DOCS), shutil.rmtree("t")
    flags = f"{SMALL} --data out/train {STILL} --steps 2 --resume"
    train(f"{flags} --out run --stop-after 1")
    shutil.rmtree("out/.tokenizer")
    train(f"{flags} --out run")
    for checkpoint in (Path("run/step-1"), Path("run/step-2")):
        assert load(checkpoint / "tokenizer.json") == source
        for name in ("config.json", "generation_config.json"):
            assert load(checkpoint / name).items() >= {"bos_token_id": BOS}.items()
            assert load(checkpoint / name)["eos_token_id"] == eos
        settings = load(checkpoint / "tokenizer_config.json")
        assert settings["tokenizer_class"] and settings.get("model_max_length", 32) == 32
    write_bytewise("out/.tokenizer", shift=1)
    assert "notice: checkpoints get no tokenizer" in train(f"{flags} --out second").stdout
    assert not Path("second/latest/tokenizer.json").exists()
