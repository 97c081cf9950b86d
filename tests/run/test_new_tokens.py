"""Shards whose tokenizer has added tokens that the model of --init lacks, or never trained."""

import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from bytewise import write_bytewise
from chats import QWEN_TOKENS, STYLES, chat
from folders import assert_same_run
from harness import refused, train
from models import CONFIG, EMBEDDING, HEAD, STILL, make_tensors, write_model
from safetensors.numpy import load_file

pytestmark = pytest.mark.usefixtures("run")  # which also moves to a scratch folder

END, OPEN, CLOSE = QWEN_TOKENS  # 256, 257 and 258
TEMPLATE = STYLES["qwen2"][0]
TEXTS = [{"text": f"{OPEN}the ring{CLOSE} passes keys"}] * 6
TALKS = [chat("who passes keys?", "the ring")] * 4
TRAIN = f"--init model --data shards/train {STILL} --seq-len 128 --out run"
EVALUATE = "--init model --steps 0 --seq-len 128 --threads 1"


def base_model(specials=(END,), rows=257, tied=True, scales=None):
    """`scales` multiply some rows of the embedding and the head. Returns the weights."""
    config = CONFIG | {"vocab_size": rows, "tie_word_embeddings": tied}
    tensors = make_tensors(config)
    for name in tensors.keys() & {EMBEDDING, HEAD}:
        for row, scale in (scales or {}).items():
            tensors[name][row] *= scale
    write_bytewise(write_model(Path("model"), config, tensors), specials, False, eos_token=END)
    return tensors


@pytest.fixture
def prepare(run):
    def prepare(records, specials=QWEN_TOKENS, template=TEMPLATE, out="shards"):
        write_bytewise(f"{out}-tokenizer", specials, False, eos_token=CLOSE, chat_template=template)
        Path("a.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records * 2))
        run(f"a.jsonl --tokenizer {out}-tokenizer --val-fraction 0 --pack 128 --out {out}")

    return prepare


def notices(done):
    return "\n".join(line for line in done.stdout.splitlines() if line.startswith("notice:"))


def saved(name):
    return json.loads(Path("run/latest", name).read_text())


def added_tokens():
    return {token["content"]: token["id"] for token in saved("tokenizer.json")["added_tokens"]}


def assert_weights(before, fresh=(), rows=259):
    """The `fresh` rows are their matrix's mean row, and every other weight is as it was."""
    after = load_file("run/latest/model.safetensors")
    assert after.keys() == before.keys() and saved("config.json")["vocab_size"] == rows
    for name, old in before.items():
        new = after[name]
        if name in (EMBEDDING, HEAD):
            assert len(new) == rows
            for row in fresh:
                np.testing.assert_allclose(new[row], old.mean(0, np.float64), atol=1e-6)
            kept = [row for row in range(rows) if row not in fresh]
            old, new = old[kept], new[kept]
        np.testing.assert_allclose(new, old, rtol=0, atol=1e-20, err_msg=name)


@pytest.mark.parametrize("records", [TEXTS, TALKS], ids=["text", "conversations"])
@pytest.mark.parametrize("tied, ranks", [(True, 1), (False, 2)])
def test_the_embedding_and_the_head_grow_by_mean_rows(prepare, records, tied, ranks):
    ranks = 3 - ranks if records is TALKS else ranks
    before = base_model(tied=tied)
    prepare(records)
    said = notices(train(f"{TRAIN} --fsdp all", ranks=ranks))
    assert f'"{OPEN}" (257)' in said and f'"{CLOSE}" (258)' in said
    assert_weights(before, fresh=[257, 258])
    assert added_tokens() == {END: 256, OPEN: 257, CLOSE: 258}


def test_tokens_that_have_spare_rows_need_no_more(prepare):
    before = base_model(rows=264)
    prepare(TEXTS)
    assert f'"{OPEN}" (257)' in notices(train(TRAIN))
    assert_weights(before, rows=264)
    assert added_tokens() == {END: 256, OPEN: 257, CLOSE: 258}


def test_a_notice_names_only_the_first_few(prepare):
    before = base_model()
    prepare(TEXTS, [*QWEN_TOKENS, *(f"<extra{n}>" for n in range(100))])
    said = notices(train(TRAIN))
    assert f'"{OPEN}" (257)' in said and "<extra50>" not in said
    assert_weights(before, fresh=range(257, 359), rows=359)


def test_a_model_that_has_more_tokens_than_its_shards_keeps_them(prepare):
    before = base_model([*QWEN_TOKENS, "<own>"], rows=260)
    prepare(TEXTS)
    assert notices(train(TRAIN)) == "" and added_tokens()["<own>"] == 259
    assert_weights(before, rows=260)


@pytest.mark.parametrize(
    "records, tied, ranks, fresh",
    [(TALKS, True, 1, [257]), (TALKS, False, 2, [257]), (TEXTS, True, 1, [])],
    ids=["tied", "untied", "text"],
)
def test_an_untrained_row_of_an_added_token_is_reset_for_conversations(
    prepare, records, tied, ranks, fresh
):
    """Row 258 is small but above the limit, and row 7 is of an ordinary token."""
    before = base_model(QWEN_TOKENS, 260, tied, {7: 0, 257: 5e-4, 258: 2e-3})
    prepare(records, [*QWEN_TOKENS, "<new>"] if records is TEXTS else QWEN_TOKENS)
    said = notices(train(f"{TRAIN} --fsdp all", ranks=ranks))
    assert (f'"{OPEN}" (257)' in said) == bool(fresh) and CLOSE not in said
    assert_weights(before, fresh, rows=260)


def test_an_evaluation_changes_no_row(prepare):
    base_model(QWEN_TOKENS, 259, scales={257: 0})
    prepare(TALKS), prepare([chat("and values?", "too")], out="other")
    flags = f"{EVALUATE} --data other/train --val-data shards/train"
    with_tokenizer = train(flags)
    Path("model/tokenizer.json").unlink()
    losses = [done.stdout.split("val loss ")[1][:6] for done in (with_tokenizer, train(flags))]
    assert losses[0] == losses[1] and notices(with_tokenizer) == ""


def test_ids_past_the_rows_are_refused_without_the_shards_tokenizer(prepare):
    base_model()
    prepare(TEXTS)
    shutil.rmtree("shards/.tokenizer")
    assert "outside the vocabulary of 257" in refused(TRAIN)


@pytest.mark.parametrize("gone", [[], ["shards/.tokenizer"], ["shards/.tokenizer", "model"]])
@pytest.mark.parametrize("records", [TEXTS, TALKS], ids=["text", "conversations"])
def test_a_run_that_grew_resumes_as_itself(prepare, records, gone):
    base_model([END, OPEN], 258, tied=False, scales={257: 0})
    prepare(records)
    flags = f"{TRAIN} --lr 1e-3 --steps 4"
    train(f"{flags} --out whole")
    train(f"{flags} --stop-after 2")
    for folder in gone:
        shutil.rmtree(folder)
    assert notices(train("--out run --resume" if gone else f"{flags} --resume")) == ""
    assert_same_run(Path("run"), Path("whole"))
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
        assert saved(name) == json.loads(Path("whole/latest", name).read_text())


@pytest.mark.parametrize(
    "flags, ranks",
    [(TRAIN, 2), (f"{EVALUATE} --val-data shards/train", 1)],
    ids=["training", "evaluation"],
)
def test_a_token_under_two_ids_is_refused(prepare, flags, ranks):
    base_model([END, CLOSE, OPEN], 259)
    prepare(TEXTS)
    line = refused(flags, ranks=ranks)
    assert all(word in line for word in ("<|im_", "257", "258", "--tokenizer model")), line
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "flags",
    [
        f"{TRAIN} --data other/train",
        f"{TRAIN} --val-data other/train",
        f"{EVALUATE} --val-data shards/train --val-data other/train",
    ],
    ids=["sources", "validation", "evaluation"],
)
def test_conversations_must_share_their_chat_template(prepare, flags):
    base_model(QWEN_TOKENS, 259)
    prepare(TALKS)
    prepare(TALKS, template=TEMPLATE.replace("Be helpful", "Be brief"), out="other")
    line = refused(flags)
    assert all(word in line for word in ("chat template", "shards/train", "other/train")), line
    shutil.rmtree("other")
    prepare(TALKS, out="other")  # as the message advises
    train(flags)


def test_text_may_come_from_a_tokenizer_with_another_template(prepare):
    base_model(QWEN_TOKENS, 259)
    prepare(TALKS)
    prepare(TEXTS, template="{{ messages }}", out="other")
    train(f"{TRAIN} --data other/train")
    assert saved("tokenizer_config.json")["chat_template"] == TEMPLATE


def test_a_resume_is_not_refused_for_its_tokens_or_templates(prepare):
    base_model(QWEN_TOKENS, 259)
    prepare(TALKS), prepare(TALKS, out="other")
    train(f"{TRAIN} --data other/train --steps 2 --stop-after 1")
    write_bytewise("other/.tokenizer", [END, CLOSE, OPEN], False, chat_template="{{ messages }}")
    assert "resuming from step 1" in train("--out run --resume").stdout


def test_the_shards_of_llm_c_get_a_notice():
    base_model()
    header = struct.pack("<3i", 20240520, 1, 200).ljust(1024, b"\0")
    Path("web.bin").write_bytes(header + np.arange(200, dtype="<u2").tobytes())
    said = notices(train(f"--init model --data web.bin {STILL}"))
    assert "nothing shows that --data is of the model's tokenizer" in said


def test_a_new_token_under_two_ids_in_the_shards_is_refused(prepare):
    base_model()
    prepare(TEXTS)
    prepare(TEXTS, [END, CLOSE, OPEN], out="other")
    assert "other shards have it as" in refused(f"{TRAIN} --val-data other/train")


def test_texts_with_a_new_token_leave_a_chat_model_its_template(prepare):
    base_model(QWEN_TOKENS, 259)
    Path("model/chat_template.jinja").write_text(TEMPLATE)
    prepare(TEXTS, [*QWEN_TOKENS, "<new>"], template=None)
    assert "and grows to 260" in refused(f"{TRAIN} --vocab 259")
    train(TRAIN)
    assert Path("run/latest/chat_template.jinja").read_text() == TEMPLATE
    assert added_tokens()["<new>"] == 259 and saved("tokenizer_config.json")["eos_token"] == END
