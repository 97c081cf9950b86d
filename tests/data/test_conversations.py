"""The trainer on conversations: an answer's loss is the one that it would have when served."""

import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from chats import CHATS, chat, served, stored, write_model
from harness import CUDA, read_log, train
from models import CONFIG, make_tensors
from models import write_model as write_weights
from transformers import AutoTokenizer, PreTrainedTokenizerFast

pytestmark = pytest.mark.usefixtures("run")  # which also moves to a scratch folder
DOC, SIZES = 256, CONFIG | {"vocab_size": 270}
RECORDS = [*CHATS[2:5], chat("a", "b", "c", "d", "e", "f", system="in the ring")]


def prepare(run, style, records, flags=""):
    write_weights(Path("weights"), SIZES, make_tensors(SIZES))
    write_model("model", style)
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    run(f"a.jsonl --tokenizer model --val-fraction 0 {flags}")


def evaluate(flags, name, backend="cpu", ranks=1):
    """Returns the loss, the number of targets and the output."""
    flags += f" --init weights --steps 0 --val-windows 99 --out {name}"
    output = train(flags, backend, ranks).stdout
    (step,) = read_log(name)
    return step["val_loss"], sum(step["val_targets_by_position"]), output


def one_at_a_time(records):
    """Each served prompt and its answer get a window of their own, and no document token."""
    tokenizer, windows = PreTrainedTokenizerFast.from_pretrained("model"), []
    for prompt, answer in (pair for record in records for pair in served(tokenizer, record)):
        windows += [*(~token for token in prompt), *answer]
        windows += [~1] * (-len(windows) % 256)
    np.save("alone.npy", np.array([*windows, ~1], "<i4"))
    return evaluate("--val-data alone.npy --seq-len 256", "alone")[:2]


SPLITS = [(1, ""), (3, "--layout striped"), (2, "--layout contiguous"), (4, "--dp 2 --bitwise 2")]


@pytest.mark.parametrize("style", ["qwen2", "qwen3", "mistral"])
def test_packed_conversations_have_their_served_loss(run, style):
    prepare(run, style, RECORDS, "--pack 256")
    loss, targets = one_at_a_time(RECORDS)
    for ranks, flags in SPLITS:
        got = evaluate(f"--val-data out/train --seq-len 256 {flags}", f"run-{ranks}", ranks=ranks)
        assert got[:2] == (pytest.approx(loss, abs=2e-6), targets)


@pytest.mark.parametrize("backend", ["emu", CUDA])
def test_the_cuda_source(run, backend):
    prepare(run, "qwen3", RECORDS, "--pack 256")
    got = evaluate("--val-data out/train --seq-len 256", "run", backend, 2)
    assert got[:2] == pytest.approx(one_at_a_time(RECORDS), abs=1e-2)


@pytest.mark.parametrize("seq_len", [48, 61, 100])
def test_an_answer_whose_conversation_was_cut_is_no_target(run, seq_len):
    prepare(
        run, "llama", [chat(f"is it {n}?", "it is" * (n % 4), "sure?", "yes") for n in range(20)]
    )
    # Version 0.2.0 wrote conversations end to end, with 0 for the length of their runs.
    stream = [a for a, b in itertools.pairwise(stored()) if (a, b) != (~DOC, ~DOC)]
    path, size = Path("out/train/000000.npy"), b"(%d,)" % len(stored())
    header = (
        path.read_bytes()[:1023].replace(size, b"(%d,)" % len(stream)).replace(b" 128 ", b" 0 ")
    )
    path.write_bytes(header.ljust(1023) + b"\n" + np.array(stream, "<i2").tobytes())
    start, wanted = 0, 0
    for at in range((len(stream) - 1) // seq_len * seq_len):
        start = at if stream[at] == ~DOC else start
        wanted += stream[at + 1] >= 0 and start // seq_len == at // seq_len
    _, targets, output = evaluate(f"--val-data out/train --seq-len {seq_len}", "run")
    assert 0 < targets == wanted and "prepare it again" in output


def test_the_document_token_is_the_shards_unless_it_is_turned_off(run):
    prepare(run, "llama", RECORDS, "--pack 256")
    usual, given, off = (
        evaluate(f"--val-data out/train --seq-len 256 {flag}", f"run{i}")
        for i, flag in enumerate(["", f"--doc-token {DOC}", "--doc-token none"])
    )
    assert usual[0] == given[0] != off[0]
    assert "mean context" in usual[2] and "mean context" not in off[2]


def test_a_base_model_gets_the_template_and_stops_after_an_answer(run):
    prepare(run, "qwen2", RECORDS, "--pack 256")
    Path("weights/tokenizer.json").write_bytes(Path("model/tokenizer.json").read_bytes())
    Path("weights/generation_config.json").write_text('{"eos_token_id": 256}')
    flags = "--init weights --data out/train --seq-len 256 --steps 2 --lr 1e-3 --out run"
    train(f"{flags} --stop-after 1")
    Path("out/.tokenizer").rename("gone")
    train(f"{flags} --resume")
    for name in ("config.json", "generation_config.json"):
        assert json.loads(Path("run/step-2", name).read_text())["eos_token_id"] == 258
    tuned, source = (AutoTokenizer.from_pretrained(folder) for folder in ("run/step-2", "model"))
    assert [*served(tuned, RECORDS[0])] == [*served(source, RECORDS[0])]
