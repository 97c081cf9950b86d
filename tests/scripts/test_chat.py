"""data/prepare.py on conversations: each answer is a target once, after its served prompt."""

import itertools
import json
import random
import shlex
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.json
import pyarrow.parquet
import pytest
from chats import CALL, CHATS, MERGES, QWEN, STYLES, chat, served, stored, taught, write_model
from harness import ROOT, SMALL, read_log, train
from transformers import PreTrainedTokenizerFast

from context_tools import shards

pytestmark = pytest.mark.usefixtures("run")  # which also moves to a scratch folder
DOC = 256


@pytest.fixture
def prepare(run):
    def prepare(records, flags="", style="qwen2", template=None, status=0):
        write_model("model", style, template)
        Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
        return run(f"a.jsonl --tokenizer model --val-fraction 0 {flags}", status)

    return prepare


def targets(style="qwen2", folder="out/train"):
    """Their text, with | for the end token where it closes a run of targets."""
    specials = STYLES[style][1]
    names = [bytes([b]) for b in range(256)]
    names += [name.encode() for name in (*specials, *map("".join, MERGES))]
    text = b"".join(names[t] if t >= 0 else b"\0" for t in [*stored(folder), -1]).decode()
    return text.replace(specials[-1] + "\0", "|").replace("\0", "")


def document_count(folder="out/train"):
    """Without the padding, which is made of document tokens alone."""
    return sum(a == ~DOC != b for a, b in itertools.pairwise(stored(folder)))


def check_invariant(records, style):
    tokenizer = PreTrainedTokenizerFast.from_pretrained("model")
    wanted = Counter(pair for record in records for pair in served(tokenizer, record))
    assert Counter(taught(stored(), DOC, style in ("llama", "mistral"))) == wanted


# ---- The invariant ----


@pytest.mark.parametrize("style", STYLES)
def test_what_is_trained_is_what_is_served(prepare, style):
    output = prepare(CHATS, style=style)
    check_invariant(CHATS, style)
    assert f"{np.mean(np.array(stored()) >= 0):.1%} of them targets" in output
    assert f"conversations: 6; {5 * (style == 'qwen3')} became several documents" in output


WORDS = ["the", " the", "in", "\n", "\n\n", " ", "assistant", "user", "caf\u00e9", "?", "1", "{"]
# What a template may do with a message's text. Most depend on what follows the message.
WRITINGS = [
    "{{ m.content }}",
    "{{ m.content | trim }}",
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}",
    "{{ m.content }}{{ ' (old)' if m.role == 'user' and loop.revindex > 2 }}",
    "{{ 'Answer: ' if loop.last and m.role == 'assistant' }}{{ m.content }}",
    "{{ m.content if m.role != 'user' or loop.revindex < 4 else m.content[:2] }}",
]


def random_chat(rng):
    def words():
        return "".join(rng.choices(WORDS, k=rng.randint(0, 5))) + "."

    record = chat(*(words() for _ in range(2 * rng.randint(1, 4))), system=rng.choice(["", "Hi."]))
    for answer in record["messages"]:
        if answer["role"] == "assistant":
            answer["content"] = f"<think>{words()}</think>" * rng.randint(0, 1) + words()
            answer |= {"tool_calls": [CALL], "content": ""} if rng.random() < 0.2 else {}
    return record


@pytest.mark.parametrize("seed", range(12))
def test_random_conversations_and_templates(prepare, seed):
    rng, style = random.Random(seed), [*STYLES][seed % 4] if seed < 4 else "qwen2"
    template = QWEN.replace("ANSWER", WRITINGS[seed % len(WRITINGS)]) if seed >= 4 else None
    records = [random_chat(rng) for _ in range(25)]
    prepare(records, rng.choice(["", "--pack 1k"]), style, template)
    check_invariant(records, style)


@pytest.mark.parametrize(
    ("style", "documents"), [("llama", 1), ("qwen2", 1), ("qwen3", 3), ("mistral", 3)]
)
def test_a_conversation_stays_one_document_where_it_can(prepare, style, documents):
    prepare([chat("a", "b", "c", "d", "e", "f", system="s")], style=style)
    assert document_count() == documents


def test_a_weight_of_zero_makes_an_answer_context(prepare):
    record = chat("q", "wrong", "again", "right")
    record["messages"][1]["weight"] = 0
    prepare([record])
    assert targets() == "right|"
    check_invariant([record], "qwen2")


def test_a_template_file_with_generation_marks_comes_first(prepare):
    Path("model").mkdir()
    Path("model/chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.role[0] }}:{% generation %}{{ m.content }}"
        "{% endgeneration %}{{ eos_token }}{% endfor %}{{ 'a:' if add_generation_prompt }}"
    )
    prepare([chat("q", "r")])
    assert stored() == [*(~t for t in (DOC, *b"u:q", 258, *b"a:")), *b"r", 258, *[~DOC] * 23]


def test_the_summary_ends_with_an_example(prepare):
    example = prepare([chat("why?", "because")]).splitlines()[-2]
    assert example.endswith("why?<|im_end|>\\n<|im_start|>assistant\\n[[because<|im_end|>]]\\n")


# ---- Records as they are published ----

PLAIN = chat("add\n\n1 2", "3", system="Be brief.")
SYSTEM, QUESTION, ANSWER = PLAIN["messages"]
PARTS = [{"type": "text", "text": "add\n"}, {"type": "text", "text": "\n1 2"}]
SHAPES = {
    "string": {"messages": json.dumps(PLAIN["messages"])},
    "sharegpt": {
        "conversations": [
            {"from": name, "value": m["content"]}
            for name, m in zip(["system", "human", "gpt"], PLAIN["messages"], strict=True)
        ]
    },
    "completion": {"system": "Be brief.", "prompt": "add\n\n1 2", "completion": "3"},
    "completion-turns": {"prompt": [SYSTEM, QUESTION], "completion": [ANSWER]},
    "alpaca": {"system": "Be brief.", "instruction": "add", "input": "1 2", "output": "3"},
    "parts": {"messages": [SYSTEM, QUESTION | {"content": PARTS}, ANSWER]},
    "system-parts": {"system": [{"text": "Be brief."}], "messages": [QUESTION, ANSWER]},
    "beside": {"system": "Be brief.", "messages": [QUESTION, ANSWER], "tools": None},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_shapes_of_records(prepare, shape):
    prepare([SHAPES[shape]])
    check_invariant([PLAIN], "qwen2")


# Given an object, the first fails, and the second silently writes it as Python does.
WANT_STRINGS = ["{{ call.name + call.arguments }}", "{{ call.name }}{{ call.arguments }}"]


@pytest.mark.parametrize("arguments", [{"x": 1}, '{"x": 1}'])
@pytest.mark.parametrize("content", [{}, {"content": None}, {"content": ""}])
def test_arguments_reach_the_template_as_it_needs_them(prepare, arguments, content):
    call = {"id": "7", "type": "function", "function": {"name": "f", "arguments": arguments}}
    record = {"messages": [QUESTION, {"role": "assistant", "tool_calls": [call]} | content]}
    prepare([record])
    assert targets() == '{"name": "f", "arguments": {"x": 1}}|'
    for i, call in enumerate(WANT_STRINGS):
        text = call.replace("call.", "call.function.")
        template = STYLES["qwen2"][0].replace("{{ call.function | tojson }}", text)
        prepare([record], f"--out {i}", template=template)
        assert targets(folder=f"{i}/train") == 'f{"x": 1}|'


def test_another_field_may_hold_the_messages_as_json(prepare):
    prepare([{"dialog": json.dumps(PLAIN["messages"])}], "--field dialog")
    check_invariant([PLAIN], "qwen2")


def test_what_is_not_read_gets_a_note(prepare):
    record = PLAIN | {"id": 1, "context": "c", "tools": [CALL]}
    notes = [line for line in prepare([record], style="llama").splitlines() if "note:" in line]
    for word, note in zip(["tools", "'context'"], notes, strict=True):
        assert word in note


def test_an_answer_that_would_merge_with_its_prompt_is_stored_once(prepare):
    prepare([record := chat("q", "\nr")])
    check_invariant([record], "qwen2")
    assert document_count() == 1


def test_the_templates_own_options(prepare):
    template = QWEN.replace("ANSWER", "{{ m.content }}{{ mood }}")
    prepare([chat("q", "r") | {"chat_template_kwargs": {"mood": "!"}}], template=template)
    assert targets() == "r!|"


def test_a_tables_nulls_are_no_values(prepare, run):
    other = {"function": {"name": "g", "arguments": {"c": "x"}}}
    call = {"role": "assistant", "content": "", "tool_calls": [other]}
    records = [*CHATS, {"messages": [QUESTION, call]}]
    prepare(records)
    pyarrow.parquet.write_table(pyarrow.json.read_json("a.jsonl"), "a.parquet")
    run("a.parquet --tokenizer model --val-fraction 0 --out parquet")
    assert stored("parquet/train") == stored()


def test_a_record_with_a_text_and_messages(prepare):
    both = [record | {"text": "t"} for record in CHATS]
    assert "--field messages" in prepare(both, "--out text")
    assert Path("text/train/000000.bin").exists()
    prepare(both, "--field messages")
    check_invariant(CHATS, "qwen2")


def test_text_beside_conversations_is_all_targets(prepare, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_TOKENS", 7)
    monkeypatch.setattr(shards, "COPY_TOKENS", 4)
    records = [{"text": "abcdefghjk"}, chat("q", "r"), {"text": "z"}]
    assert "give --pack 64 " in fails(prepare, records)
    prepare(records, "--pack 64")
    assert targets() == "abcdefghjk<|endoftext|>r|z<|endoftext|>"


def test_validation_takes_whole_conversations(prepare):
    prepare([chat("q", "r", "s", str(n)) for n in range(10)], "--val-fraction 0.19", "qwen3")
    assert (document_count(), document_count("out/val")) == (16, 4)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_conversation_that_is_labelled_false_is_left_out(prepare, shape):
    records = [SHAPES[shape] | {"label": label} for label in (False, 0, True, None, "false")]
    assert "labelled false: 1 records" in prepare(records)
    check_invariant([PLAIN] * 4, "qwen2")
    assert "all are labelled false" in fails(prepare, records[:1], "--out none")


@pytest.mark.parametrize("keys", [("instruction", "output"), ("prompt", "completion")])
def test_an_answer_that_looks_like_turns_is_text(prepare, keys):
    answer = json.dumps(PLAIN["messages"])
    prepare([dict(zip(keys, ["Write a chat.", x], strict=True)) for x in (answer, 4)])
    assert targets() == f"{answer}|4|"


def test_validation_leaves_a_small_corpus_its_bulk(prepare):
    for n in range(4):
        records = [chat("q", f"{n}" * 900), chat("q", "a"), chat("q", "b")]
        prepare(records, f"--val-fraction 0.01 --out {n}")
        assert len(targets(folder=f"{n}/val")) == 2


def test_any_end_of_a_thought_counts(prepare):
    template = THINKING.replace("</think>", "[BEGIN ANSWER] So:")
    line = fails(prepare, [answered(reasoning="hm") | NO_THINKING], template=template)
    assert "has closed the thought" in line


def test_a_label_beside_a_text_means_nothing(prepare):
    assert "documents: 1," in prepare([{"text": "dull", "label": False}])


THOUGHT = "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
THINKING = QWEN.replace("ANSWER", THOUGHT + "{{ m.content }}").replace(
    "assistant\n{% endif", "assistant\n{{ '<think></think>' if enable_thinking is false }}{% endif"
)
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.mark.parametrize("key", ["reasoning_content", "reasoning", "thinking"])
@pytest.mark.parametrize("shape", ["alpaca", "completion", "completion-turns"])
def test_reasoning_beside_a_records_fields_belongs_to_its_answer(prepare, key, shape):
    record = SHAPES[shape] | {key: "hm"}
    prepare([record], template=THINKING)
    assert targets() == "<think>hm</think>3|"
    assert f"leaves out the {key}" in fails(prepare, [record], "--out plain")


@pytest.mark.parametrize("fields", [{"reasoning_content": "hm"}, {"content": "<think>hm</think>3"}])
def test_reasoning_after_a_closed_thought_is_refused(prepare, fields):
    line = fails(prepare, [answered(**fields) | NO_THINKING], template=THINKING)
    assert "has closed the thought with </think>" in line
    prepare([answered() | NO_THINKING, answered(reasoning_content="hm")], template=THINKING)
    assert targets() == "3|<think>hm</think>3|"


@pytest.mark.parametrize(
    "result", [{"m": "caf\u00e9"}, [1, {"text": True}], [{"text": "a", "n": 1}]]
)
@pytest.mark.parametrize(
    "writing",
    ["m.content", "'' + m.content", "m.content | tojson if m.role == 'tool' else m.content"],
)
def test_a_tools_result_may_be_an_object(prepare, result, writing):
    turns = [QUESTION, ANSWER | {"tool_calls": [CALL]}, {"role": "tool", "content": result}, ANSWER]
    prepare([{"messages": turns}], template=QWEN.replace("ANSWER", f"{{{{ {writing} }}}}"))
    text = PreTrainedTokenizerFast.from_pretrained("model").decode([max(t, ~t) for t in stored()])
    assert f"tool\n{json.dumps(result, ensure_ascii=False)}<|im_end|>" in text


# ---- Nothing vanishes ----


def fails(prepare, records, flags="", template=None):
    write_model("model", "qwen2", template)
    Path("a.jsonl").touch()
    return prepare(records, flags, template=template, status=2)


def answered(**fields):
    return {"messages": [QUESTION, ANSWER | fields]}


BAD_RECORDS = [
    (chat("q"), "none is a target"),
    ({"messages": []}, "none is a target"),
    ({"messages": "hello"}, "cannot be read as messages"),
    (answered(role="Assistant"), "spell it"),
    (answered(content=None), "a content that is text"),
    (answered(content=[{"type": "image"}]), "a content that is text"),
    (answered(content=[{"type": "reasoning", "text": "hm"}]), "a content that is text"),
    (answered(thought="hm"), "leaves out the thought of message 2"),
    (answered(weight=0.5), "give 0 or 1"),
    (answered(reasoning_content="hm"), "leaves out the reasoning_content of message 2"),
    (answered(function_call={"name": "f"}), "leaves out the function_call of message 2"),
    ({"instruction": "q", "output": "r", "history": [["a", "b"]]}, "history"),
    (chat("q", "\ud83d"), "surrogate"),
    (chat("<|endoftext|>", "r"), "document token 256 inside it"),
]


@pytest.mark.parametrize(("record", "cause"), BAD_RECORDS)
def test_bad_conversations_are_named_or_skipped(prepare, record, cause):
    records = [chat("q", "r"), record, chat("q", "s")]
    line = fails(prepare, records)
    assert "a.jsonl, line 2" in line and cause in line
    assert "0 files, 1 records" in prepare(records, "--skip-bad") and targets() == "r|s|"


EACH = "{%% for m in messages %%}%s{%% endfor %%}"
TURN = "{{ m.content }}<|im_end|>"


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        (EACH % TURN, "a tool call of message 3"),
        (EACH % f"{{% if m.role != 'system' %}}{TURN}{{% endif %}}", "the content of message 1"),
        (EACH % "{{ m.content[:14] }}{{ m.tool_calls | default([]) | tojson }}.", "the content"),
    ],
)
def test_a_template_that_drops_a_part_is_refused(prepare, template, cause):
    record = {"messages": [SYSTEM, QUESTION, ANSWER | {"tool_calls": [CALL]}]}
    line = fails(prepare, [record], template=template)
    assert f"leaves out {cause}" in line and "in a copy of the tokenizer's folder" in line


@pytest.mark.parametrize(
    ("flags", "template", "cause"),
    [
        ("--skip-bad", "", "needs a chat template"),
        ("--tokenizer bytes", None, "needs a chat template"),
        ("--literal", None, "no --literal"),
        ("", EACH % "{{ m.content }} ", "no end after it"),
        ("", EACH % "{{ m.role }}<|im_end|>", "writes no answer"),
        ("", "{% for %}", "the chat template fails"),
        ("", "{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("", "{{ messages.append(1) }}", "unsafe"),
        ("--pack 0", None, "from 2 to 16M"),
        ("--pack long", None, "--pack"),
    ],
)
def test_bad_templates_and_flags(prepare, flags, template, cause):
    assert cause in fails(prepare, [chat("q", "r")], flags, template)


def test_a_conversation_longer_than_a_run_is_refused_or_skipped(prepare):
    records = [chat("q" * 60, "a"), chat("q", "r"), chat("q", "s" * 99)]
    line = fails(prepare, records, "--pack 64")
    assert "line 3" in line and (length := int(line.split("give --pack ")[1].split()[0])) > 99
    assert f"give --pack {length} " in fails(prepare, records, f"--pack {length - 1}")
    prepare(records, f"--pack {length} --out whole")
    assert "2 records" in prepare(records, "--pack 64 --skip-bad") and targets() == "r|"


# ---- The closing line ----


@pytest.mark.parametrize("words", [3, 700, 1100])
def test_one_epoch_of_the_closing_line_trains_on_each_answer_once(prepare, words):
    records = [chat("q" * (words + n), f"r{n}", "more?", "no") for n in range(9)]
    line = prepare(records, "--val-fraction 0.01").splitlines()[-1]
    flags = f"{line.partition('/train ')[2]} {SMALL} --layers 1 --lr 0"
    train(f"{flags} --epochs 1")
    again = flags.replace("--data out/train --val-data out/val", "--val-data out/train")
    train(f"{again} --steps 0 --val-windows all --out all")
    (scored,), run = read_log("all"), read_log("out/run")
    assert sum(scored["val_targets_by_position"]) == 8 * len("r1|no|") and "val_loss" in run[-1]
    assert all(step["loss"] for step in run)
    assert (
        run[-1]["tokens"] == len(stored()) - json.loads(Path("all/run.json").read_text())["seq_len"]
    )


def test_the_closing_line_names_a_new_folder(prepare):
    Path("out/run").mkdir(parents=True)
    assert "--out out/run-2 " in prepare([PLAIN])


@pytest.mark.parametrize(("short", "named"), [(99, True), (98, False)])
def test_a_few_long_conversations_get_a_note(prepare, short, named):
    records = [chat("q", "r")] * short + [chat("q" * 150, "r")] * (100 - short)
    output = prepare(records)
    assert "--seq-len 256 " in output and ("--pack 64 --skip-bad" in output) == named
    assert f"{100 - short} records" in prepare(records, "--pack 64 --skip-bad --out short")


def test_the_closing_line_starts_from_the_model(run, text):
    write_model("t", "qwen2")
    assert "--init" not in run(f"{text} --tokenizer t --out first")
    train(f'--data first/train {SMALL} --seq-len 32 --steps 1 --out "it\'s a $run"')
    line = run(f'{text} --tokenizer "it\'s a $run/latest" --out=-new').splitlines()[-1]
    program, *flags = shlex.split(line.removeprefix("train with: "))
    assert program == str(ROOT / "train") and flags[:2] == ["--init", "it's a $run/latest"]
    train(f"{shlex.join(flags)} --seq-len 32 --steps 1 --out tuned")
    assert read_log("tuned")[-1]["val_loss"] > 0
