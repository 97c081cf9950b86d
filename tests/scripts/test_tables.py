"""data/prepare.py on CSV, TSV and JSON, as spreadsheets and pandas save them."""

import csv
import io
import json
import random
from pathlib import Path

import pandas
import pytest
from chats import chat, stored, write_model
from corpora import as_bytes, tokens

from context_tools import tables

TEXTS = ['"Stop," he said.', "a,b;c\td", 'two\nlines, "quoted"', '"all"', "caf\u00e9 [1]", "NaN"]
SAVES = {
    "a.csv": lambda frame, path: frame.to_csv(path),
    "excel.csv": lambda frame, path: frame.to_csv(
        path, sep=";", index=False, encoding="utf-8-sig", lineterminator="\r\n"
    ),
    "a.tsv": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "all.tsv": lambda frame, path: frame.to_csv(path, sep="\t", quoting=csv.QUOTE_ALL),
    "tabs.csv": lambda frame, path: frame.to_csv(path, sep="\t", encoding="utf-16"),
    "a.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "nan.json": lambda frame, path: Path(path).write_text(json.dumps(frame.to_dict("records"))),
    "spread.json": lambda frame, path: frame.to_json(path, indent=2),
    "a.parquet": lambda frame, path: frame.to_parquet(path),
}
for orient in ("records", "columns", "index", "split", "table"):
    SAVES[f"{orient}.json"] = lambda frame, path, orient=orient: frame.to_json(path, orient=orient)


@pytest.mark.parametrize("name", SAVES)
def test_texts_as_pandas_saves_them(run, monkeypatch, name):
    monkeypatch.setattr(tables, "JSON_CHARS", 3)
    scores = [1, None, float("inf"), -float("inf"), 0, 2]
    SAVES[name](pandas.DataFrame({"text": TEXTS, "score": scores}), name)
    run(f"{name} --val-fraction 0")
    assert tokens() == as_bytes(TEXTS)


CHATS = {
    "alpaca": [
        {"instruction": "add", "input": "1 2", "output": "3", "label": True},
        {"instruction": "wrong", "output": "4", "label": False},
        {"instruction": "greet", "output": 'say "hi"', "label": True},
    ],
    "messages": [chat('it\'s "so"', "yes\nit is"), chat("q", "r")],
    "turns": [{"prompt": chat("q")["messages"], "completion": chat("q", "r")["messages"][1:]}],
}


@pytest.mark.parametrize("shape", CHATS)
def test_conversations_as_pandas_saves_them(run, shape):
    write_model("model", "qwen2")
    Path("clean.jsonl").write_text("\n".join(map(json.dumps, CHATS[shape])))
    run("clean.jsonl --tokenizer model --val-fraction 0")
    for name in ("a.csv", "a.tsv", "nan.json", "columns.json", "a.parquet"):
        SAVES[name](pandas.DataFrame(CHATS[shape]), name)
        run(f"{name} --tokenizer model --val-fraction 0 --out of-{name}")
        assert stored(f"of-{name}/train") == stored(), name


@pytest.mark.parametrize(
    "texts",
    [
        ['"Stop," he said.', "She went on."],
        ['"Stop', "now", 'please"', "end"],
        ['"never closed', "b"],
        ['"a" and "b"', 'five feet 2"', '"'],
    ],
)
def test_quotes_in_a_tsv_that_has_no_quoting_are_text(run, texts):
    Path("a.tsv").write_text("id\ttext\n" + "".join(f"1\t{text}\n" for text in texts))
    run("a.tsv --val-fraction 0")
    assert tokens() == as_bytes(texts)


def test_rows_with_a_trailing_tab_are_not_joined(run):
    Path("a.tsv").write_text('id\ttext\n1\t"open\n2\tmid\t\n3\tclose"\n')
    assert "read as text" in run("a.tsv --val-fraction 0")
    assert tokens() == as_bytes(['"open', "mid", 'close"'])


def test_a_tsv_gives_the_cells_that_a_spreadsheet_wrote():
    rng = random.Random(0)
    for width in [1, 2, 3] * 100:
        cells = ["".join(rng.choices('a"\n ', k=rng.randint(1, 5))) for _ in range(4)]
        rows = [[*["x"] * (width - 1), cell] for cell in cells]
        csv.writer(file := io.StringIO(), delimiter="\t", lineterminator="\n").writerows(rows)
        assert [*tables.TsvReader(io.StringIO(file.getvalue()), width, set())] == rows


@pytest.mark.parametrize("header", ["id,type,body", ",type,body"])
def test_a_cell_is_not_taken_for_the_header(run, header):
    Path("a.csv").write_text(text := f"{header}\n1,text,Hello\n2,image,A cat\n")
    assert "read as one text" in run("a.csv --val-fraction 0") and tokens() == as_bytes([text])


@pytest.mark.parametrize("text", ['[{"text": "a"}', '[{"text": "a"}, {"text": a}]' + " " * 99])
def test_a_cut_or_damaged_array_is_refused(run, text):
    Path("a.json").write_text(text)
    assert "record 2 is truncated, damaged" in run("a.json", status=2)
