"""data/prepare.py on token ids, on pairs for a base model, and with a tokenizer to convert."""

import io
import json
from pathlib import Path

import pytest
import sentencepiece
from bytewise import BOS, EOS, LLAMA3, write_bytewise
from chats import stored
from corpora import tokens
from harness import SMALL, read_log, train, write_text
from transformers import AutoTokenizer

DOC = 256


@pytest.fixture
def prepare(run):
    def prepare(records, flags="", status=0, bos=False, eos=LLAMA3[1]):
        write_bytewise("model", bos=bos, eos_token=eos)
        Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
        return run(f"a.jsonl --tokenizer model --val-fraction 0 {flags}", status)

    return prepare


def unpadded():
    stream = stored()
    while stream[-1] == ~DOC:
        stream.pop()
    return stream


def is_unserved():
    return Path("out/train/000000.npy").read_bytes()[:1024].split()[-1] == b"1"


@pytest.mark.parametrize(("bos", "eos"), [(True, EOS), (False, EOS), (False, BOS)])
def test_a_prompt_and_its_completion_are_joined(prepare, bos, eos):
    prepare([{"prompt": "2 + 2 =", "completion": " 4"}], bos=bos, eos=LLAMA3[eos - BOS])
    assert unpadded() == [~DOC, *(~t for t in b"2 + 2 ="), *b" 4", eos] and is_unserved() != bos
    train(f"--val-data out/train {SMALL} --seq-len 16 --steps 0 --out run")
    assert sum(read_log("run")[0]["val_targets_by_position"]) == 3


def test_a_pair_with_more_to_it_needs_a_template(prepare):
    write_bytewise("model", bos=False, eos_token=LLAMA3[1])
    Path("a.jsonl").touch()
    record = {"system": "Be brief.", "prompt": "a", "completion": "b"}
    assert "needs a chat template" in prepare([record], status=2)


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"input_ids": [5, 6]}, [5, 6]),
        ({"input_ids": [DOC, 5, 6, DOC], "labels": 1}, [5, 6, DOC]),
        ({"input_ids": [5, DOC, 6], "label": False}, [5, DOC, 6]),
        ({"input_ids": "[5, 6]", "text": ""}, [5, 6]),
        ({"input_ids": [0, DOC, 5, 6, 0], "attention_mask": [0, 1, 1, 1, 0]}, [5, 6]),
        ({"input_ids": [5, 6, DOC], "labels": [-100, 6, -100]}, [~5, 6]),
        ({"input_ids": [5, DOC, 6], "labels": [5, -100, 6]}, [5, ~DOC, 6]),
        ({"input_ids": [5, 6], "completion_mask": [0, 1]}, [~5, 6]),
    ],
)
def test_token_ids(prepare, record, expected):
    prepare([record, {"input_ids": []}])
    assert unpadded() == [~DOC, *expected] and is_unserved() == (expected[0] < 0)


def test_a_text_comes_before_ids_unless_those_are_asked_for(prepare):
    records = [{"text": "ab", "input_ids": [5, 6]}]
    prepare(records, "--out text")
    prepare(records, "--field input_ids")
    assert tokens("text/train")[1:] == [*b"ab"] and unpadded() == [~DOC, 5, 6]


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"input_ids": [5, 259]}, "the id 259"),
        ({"input_ids": [259, 5], "labels": [-100, 5]}, "the id 259"),
        ({"input_ids": [5, -1]}, "the id -1"),
        ({"input_ids": [5, 6], "labels": [6, 7]}, "the same id or -100"),
        ({"input_ids": [5, 6], "labels": [6]}, "'labels' is no list"),
        ({"input_ids": [5.5]}, "'input_ids' is no list"),
        ({"input_ids": 5}, "'input_ids' is no list"),
        ({"input_ids": [5, 6], "labels": [-100, -100]}, "none of its tokens"),
        ({"input_ids": [5, DOC, 6], "labels": [-100, -100, 6]}, "inside it"),
    ],
)
def test_bad_ids_are_named_or_skipped(prepare, run, record, cause):
    records = [{"input_ids": [7]}, record]
    assert "1 records" in prepare(records, "--skip-bad") and unpadded() == [~DOC, 7]
    assert cause in prepare(records, "--out refused", status=2)
    assert "give the --tokenizer" in run("a.jsonl --skip-bad --out refused", status=2)


def write_slow_tokenizer(kind):
    if kind == "GPT2Tokenizer":
        file = write_bytewise("model", ["<|endoftext|>"], False, [("t", "h")]) / "tokenizer.json"
        Path("model/vocab.json").write_text(
            json.dumps(json.loads(file.read_text())["model"]["vocab"])
        )
        Path("model/merges.txt").write_text("#version: 0.2\nt h\n")
        file.unlink()
    else:
        options = {"model_type": "bpe", "vocab_size": 60, "minloglevel": 2}
        sentencepiece.SentencePieceTrainer.train(
            input=write_text("a.txt"), model_writer=(model := io.BytesIO()), **options
        )
        Path("model").mkdir()
        Path("model/tokenizer.model").write_bytes(model.getvalue())
    Path("model/tokenizer_config.json").write_text(json.dumps({"tokenizer_class": kind}))


@pytest.mark.parametrize("kind", ["GPT2Tokenizer", "LlamaTokenizer"])
def test_a_tokenizer_of_another_form_is_converted(run, kind):
    write_slow_tokenizer(kind)
    Path("a.txt").write_text(text := "the ring passes keys")
    run("a.txt --tokenizer model --val-fraction 0")
    source, copy = (AutoTokenizer.from_pretrained(x) for x in ("model", "out/.tokenizer"))
    ids = source.encode(text, add_special_tokens=False)
    assert 3 < len(ids) < len(text) and copy.encode(text, add_special_tokens=False) == ids
    assert tokens()[: len(ids) + 1] == [source.bos_token_id, *ids]
