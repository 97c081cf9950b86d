"""data/prepare.py on the folders and tables of published data sets."""

import json
import os
from pathlib import Path

import datasets
import pyarrow.feather
import pyarrow.parquet
import pytest
from corpora import as_bytes, tokens

SPLITS = {"train": ["first", 'second,\n"quoted"'], "test": ["unseen"]}
CARD = """---
configs:
- config_name: default
  data_files:
  - {split: train, path: a.jsonl}
  - {split: test, path: b.jsonl}
- config_name: other
  data_files:
  - {split: train, path: b.jsonl}
---
A card.
"""


def write_table(path, texts):
    path, rows = Path(path), [{"id": i, "body": text} for i, text in enumerate(texts)]
    path.parent.mkdir(parents=True, exist_ok=True)
    table = datasets.Dataset.from_list(rows)
    if path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    elif path.suffix == ".arrow":
        pyarrow.feather.write_feather(table.data.table, path)
    else:
        writers = {".jsonl": table.to_json, ".csv": table.to_csv, ".parquet": table.to_parquet}
        writers[path.suffix](str(path))


@pytest.mark.parametrize("suffix", ["json", "jsonl", "csv", "parquet", "arrow"])
def test_tables(run, suffix):
    write_table(f"a.{suffix}", SPLITS["train"])
    run(f"a.{suffix} --field body --val-fraction 0")
    assert tokens() == as_bytes(SPLITS["train"])


@pytest.mark.parametrize("delimiter", [",", ";", "\t", ", "])
@pytest.mark.parametrize("header", ["id,text", "\r\nA title\r\n\r\nID,Text "])
def test_csv_as_spreadsheets_save_it(run, delimiter, header):
    text = f'{header}\r\n1,"a\r\nb"\r\n,\r\n \r\n2,NA\r\n3,007\r\n'.replace(",", delimiter)
    Path("a.csv").write_bytes(text.encode("utf-8-sig"))
    run("a.csv --val-fraction 0")
    assert tokens() == as_bytes(["a\nb", "NA", "007"])


def write_data_set(form):
    if form == "saved":
        tables = {name: datasets.Dataset.from_dict({"body": SPLITS[name]}) for name in SPLITS}
        datasets.DatasetDict(tables).save_to_disk("set")
    for name, texts in SPLITS.items() if form != "saved" else ():
        write_table("set/" + form.format(name, "ab"[name == "test"]), texts)
    Path("set/README.md").write_text(CARD if form == "{1}.jsonl" else "A card.")


FORMS = ["data/{}-00000-of-00001.parquet", "{}.jsonl", "data/{}/part.csv", "{1}.jsonl", "saved"]


@pytest.mark.parametrize("form", FORMS)
def test_only_one_split_of_a_data_set_is_read(run, form):
    write_data_set(form)
    output = run("set --field body --val-fraction 0")
    assert tokens() == as_bytes(SPLITS["train"])
    assert "left out: the split test" in output and "README.md" in output
    run("set --field body --val-fraction 0 --split test --out test")
    assert tokens("test/train") == as_bytes(SPLITS["test"])
    assert "no split dev" in run("set --field body --split dev --out dev", status=2)


def test_a_subset(run):
    write_data_set("{1}.jsonl")
    run("set --field body --val-fraction 0 --subset other")
    assert tokens() == as_bytes(SPLITS["test"])


def test_any_other_folder_is_read_whole(run):
    Path("in").mkdir()
    for name in (names := ["README.md", "night-train.txt", "test.txt", "train.txt"]):
        Path("in", name).write_text(f"{name}\nends")
    run("in --val-fraction 0")
    assert tokens() == as_bytes([f"{name}\nends" for name in names])
    assert "need a data set" in run("in --split test --out test", status=2)


def test_a_name_on_the_hub(run, monkeypatch):
    """The tests have no network, so a folder stands in for the hub."""
    write_data_set(FORMS[0])
    load, hub = datasets.load_dataset_builder, {"someone/stories": os.path.abspath("set")}
    monkeypatch.setattr(datasets, "load_dataset_builder", lambda name, *x: load(hub[name], *x))
    assert "left out: the split test" in run("someone/stories --field body --val-fraction 0")
    assert tokens() == as_bytes(SPLITS["train"])
    assert "cannot be read as a data set" in run("someone/else --out no", status=2)
