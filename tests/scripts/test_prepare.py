"""data/prepare.py, with tokenizers made here."""

import bz2
import gzip
import io
import json
import lzma
import os
import resource
import select
import shlex
import shutil
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from corpora import as_bytes, tokens, write_tokenizer
from harness import ROOT, SMALL, error_line, read_log, script, train

from context_tools import corpus, pieces, shards, summary
from context_tools import prepare as tool

SCRIPT = ROOT / "data/prepare.py"
TEXT = "the caf\u00e9 in the ring\n\nthen \U0001f600 the rest\n"
DOCS = [TEXT, "a second\u2028document", "the third"]
LINES = "".join(json.dumps({"id": 1, "text": doc}, ensure_ascii=False) + "\n" for doc in DOCS)


THE, RING = 130, 134  # with their leading spaces


# ---- Reading ----


def packed(text, codec):
    return pyarrow.compress(text.encode(), codec, asbytes=True)


def parquet(texts, field="text", **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(
        pyarrow.table({"id": range(len(texts)), field: texts}), file, **options
    )
    return file.getvalue()


SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode(), 1),
    "xz": lambda text: lzma.compress(text.encode()),
    "zstd": lambda text: packed(text, "zstd"),
    "zstd-frames": lambda text: packed(text[:20], "zstd") + packed(text[20:], "zstd"),
    "utf-16-no-bom": lambda text: text.encode("utf-16-le"),
    "gzip-utf-16": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(run, form):
    Path("a.txt").write_bytes(SAVED[form](TEXT))
    Path("b.jsonl").write_bytes(SAVED[form](LINES))
    output = run("a.txt b.jsonl --val-fraction 0")
    assert tokens() == as_bytes([TEXT, *DOCS]) and os.listdir("out") == ["train"]
    assert "documents: 4" in output and output.endswith("--doc-token 255\n")


def test_lz4_is_known_by_its_suffix(run):
    Path("a.jsonl.lz4").write_bytes(packed(LINES, "lz4"))
    run("a.jsonl.lz4 --val-fraction 0")
    assert tokens() == as_bytes(DOCS)


@pytest.mark.parametrize("name", ["a.jsonl", "a.JSON", "part-00000"])
def test_blank_lines_and_empty_documents_leave_no_token(run, name):
    Path(name).write_text('\n{"body": "a"}\n \n{"body": ""}\n\ufeff{"body": "\\u00e9\\n"}')
    run(f"{name} --field body --val-fraction 0")
    assert tokens() == as_bytes(["a", "\u00e9\n"])


@pytest.mark.parametrize("compression", ["none", "snappy", "zstd"])
def test_parquet_has_a_document_in_each_row(run, compression):
    docs = [f"{doc} {i}" for i in range(40) for doc in DOCS]
    Path("a").write_bytes(parquet(["", *docs], "body", compression=compression, row_group_size=50))
    run("a --field body --val-fraction 0")
    assert tokens() == as_bytes(docs)


@pytest.mark.parametrize("size", [1, 65_520, 65_523, 65_524, 65_525, 200_000])
@pytest.mark.parametrize("more", [[], ["b"]])
def test_json_lines_are_known_whatever_the_first_lines_length(run, size, more):
    docs = ["a" * size, *more]
    Path("wiki_00").write_text("".join(json.dumps({"text": doc}) + "\n" for doc in docs))
    Path("notes").write_text(notes := '{"a": 1} is an object.\n' + "b" * size)
    run("wiki_00 notes --val-fraction 0")
    assert tokens() == as_bytes([*docs, notes])


def test_folders_and_globs_give_each_file_once_in_order(run):
    Path("in/a").mkdir(parents=True)
    for name in ("in/b", "in/B", "in/a/z", "in/.hidden", "last1", "last2"):
        Path(name).write_text(name)
    Path("in/empty").touch()
    Path("in/a/circle").symlink_to("..")
    run("last2 in in/b last* --val-fraction 0")
    assert tokens() == as_bytes(["last2", "in/B", "in/a/z", "in/b", "last1"])


GOOD_LINE = b'{"text": "a"}\n'
BAD = {
    "latin.txt": (b"a\r\n" * 70000 + b"caf\xe9\n", "line 70001 has invalid bytes"),
    "latin.jsonl": (GOOD_LINE + b'{"text": "caf\xe9"}', "line 2: the record has invalid bytes"),
    "cut-utf16.txt": ("a\nb".encode("utf-16")[:-1], "truncated"),
    "binary": (b"ELF\1\2\0\0\0", "line 1 has a NUL"),
    "cut.jsonl": (GOOD_LINE + b'\n{"text": "b', "line 3: it is no whole JSON object"),
    "deep.jsonl": (b'{"a": ' * 200000, "line 1: it is no whole JSON object"),
    "cut.json": (b'[{"text": "a"}, {"te', "truncated"),
    "strings.json": (b'["a"]', "record 1: 'a' is no JSON object"),
    "field.jsonl": (GOOD_LINE + b'{"body": "b"}', "line 2: 'text' is null or no text "),
    "null.jsonl": (b'{"text": null}', "line 1: 'text' is null or no text"),
    "surrogate.jsonl": (b'{"text": "\\ud83d"}', "half a surrogate pair"),
    "comma.csv": (b"id,text\n1,a, and more\n", "line 2: it has 3 cells, not 2"),
    "cut.csv": (b'id,text\n1,"a', "truncated"),
    "cut.gz": (gzip.compress(GOOD_LINE * 9)[:-9], "truncated"),
    "cut.bz2": (bz2.compress(GOOD_LINE * 9)[:-9], "truncated"),
    "cut.xz": (lzma.compress(GOOD_LINE * 9)[:-9], "truncated"),
    "cut.zst": (packed(LINES, "zstd")[:-9], "truncated"),
    "cut.parquet": (parquet(DOCS)[:-9], "truncated"),
    "field.parquet": (parquet(DOCS, "body"), "the fields are ['id', 'body']"),
    "null.parquet": (parquet(["a", None]), "row 2: 'text' is null or no text"),
    "a.parquet.gz": (gzip.compress(parquet(DOCS)), "binary"),
    "paper.pdf": (b"%PDF-1.7", "PDF"),
    "pointer.jsonl": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_input_is_named_and_leaves_nothing(run, name):
    content, cause = BAD[name]
    Path("good.txt").write_text(TEXT)
    Path(name).write_bytes(content)
    line = run(f"good.txt {name} --out new/folder", status=2)
    assert line.startswith(f"error: {name}") and cause in line
    assert line.count("--skip-bad") == 1


def test_skip_bad_keeps_all_that_is_good_and_nothing_else(run):
    Path("in").mkdir()
    for name, (content, _) in BAD.items():
        Path("in", name).write_bytes(content)
    Path("in/broken-start").write_text('{"text": "cu\n{"text": "b"}\n')
    Path("in/dangling").symlink_to("nowhere")
    Path("in/loop").symlink_to("loop")
    os.mkfifo("in/pipe")
    Path("in/z.txt").write_text(TEXT)
    assert "a link to nothing" in run("in/dangling", status=2)
    output = run("in --skip-bad --val-fraction 0")
    assert tokens() == as_bytes(["b", "a", "a", "a", "a", TEXT])
    assert "skipped as bad: 16 files, 13 records" in output and "in/comma.csv, line 2" in output
    assert "the fields are ['text']" in run(
        "in/null.jsonl --skip-bad --field body --out no", status=2
    )


@pytest.mark.parametrize("buffer", [1, 7, 1000])
def test_short_documents_are_skipped_and_the_rest_summed_up(run, monkeypatch, buffer):
    monkeypatch.setattr(shards, "COPY_TOKENS", buffer)
    monkeypatch.setattr(shards, "SHARD_TOKENS", 5)
    docs = ["x" * size for size in (3, 9, 8, 99, 1, 19, 29, 8)]
    Path("a.jsonl").write_text("\n".join(json.dumps({"text": doc}) for doc in docs))
    output = run("a.jsonl --min-tokens 10 --val-fraction 0")
    assert tokens() == as_bytes([doc for doc in docs if len(doc) >= 9])
    assert "documents: 4," in output and "skipped as short: 4 " in output
    assert "quartiles 10 / 20 / 30, longest 100" in output


def test_a_name_with_a_line_end_leaves_the_error_whole(run):
    Path("a\nb.pdf").write_bytes(b"%PDF-")
    assert "a?b.pdf: it is a PDF" in run("a*", status=2)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("absent.txt", "absent.txt does not exist"),
        ("folder", "empty folder"),
        ("empty.txt", "empty.txt: it has no text"),
        ("a.txt --val-fraction 1", "--val-fraction"),
        ("a.txt --val-fraction nan", "--val-fraction"),
        ("a.txt --val-fraction 0.99", "leaves nothing"),
        ("a.txt --min-tokens -1", "0 or more"),
        ("a.txt --min-tokens 999", "lower --min-tokens"),
        ("a.txt --doc-token 256", "from 0 to 255"),
        ("a.txt --doc-token -1", "from 0 to 255"),
        ("a.txt --doc-token 10", "a.txt has the document token 10 inside it"),
        ("a.txt --tokenizer folder", "folder cannot be loaded"),
        ("a.txt --tokenizer a.txt", "a.txt cannot be loaded"),
        ("a.txt --out a.txt", "cannot be written"),
        ("a.txt --tokeniser bytes", "--tokeniser"),
    ],
)
def test_bad_flags(run, flags, cause):
    Path("folder").mkdir()
    Path("empty.txt").touch()
    Path("a.txt").write_text(TEXT)
    assert cause in run(flags, status=2)


# ---- Tokenizers ----

ADDS_BOS = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
}
TRUNCATES = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
PADS = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 2, "pad_type_id": 0}


@pytest.mark.parametrize(
    ("settings", "flags", "doc_token"),
    [
        ({}, "", 0),
        ({"post_processor": ADDS_BOS}, "", 1),
        ({"post_processor": ADDS_BOS}, "--doc-token <user>", 2),
        ({}, "--doc-token 199 --tokenizer model/tokenizer.json", 199),
        ({"truncation": TRUNCATES, "padding": PADS | {"pad_token": "<user>"}}, "", 0),
    ],
)
def test_exactly_one_document_token(run, settings, flags, doc_token):
    write_tokenizer("model/tokenizer.json", **settings)
    Path("a.jsonl").write_text('{"text": "the ring!"}\n{"text": "ring"}\n')
    output = run(f"a.jsonl --tokenizer model --val-fraction 0 {flags}")
    assert tokens() == [doc_token, THE, RING, ord("!"), doc_token, RING]
    assert output.endswith(f"--doc-token {doc_token}\n")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("the ring " * 500 + "the", [THE, RING] * 500 + [THE]),
        ("the\n" * 500, [THE, 10] + [THE - 1, 10] * 499),
        ("the\n\n" * 500, [THE, 10, 10] + [THE - 1, 10, 10] * 499),
        ("x" * 2000, [ord("_")] + [ord("x")] * 2000),
    ],
    ids=["words", "lines", "paragraphs", "no-breaks"],
)
def test_a_long_document_has_the_tokens_of_the_whole(run, monkeypatch, text, expected):
    monkeypatch.setattr(pieces, "PIECE_CHARS", 101)
    monkeypatch.setattr(pieces, "BATCH_CHARS", 500)
    write_tokenizer("t.json")
    Path("a.txt").write_text(text)
    Path("b.jsonl").write_text(json.dumps({"text": text}))
    run("a.txt b.jsonl --tokenizer t.json --val-fraction 0")
    assert tokens() == [0, *expected] * 2


@pytest.mark.parametrize(("size", "magic"), [(65536, 20240520), (65537, 20240801)])
def test_shards_are_as_wide_as_the_vocabulary(run, size, magic):
    write_tokenizer("t.json", size)
    Path("a.txt").write_text("the ring")
    run(f"a.txt --tokenizer t.json --val-fraction 0 --doc-token {size - 1}")
    assert tokens() == [size - 1, THE, RING]
    assert np.fromfile("out/train/000000.bin", "<i4", 5)[[0, 4]].tolist() == [magic, size]


# ---- Writing ----


def test_earlier_results_are_never_touched(run):
    Path("a.txt").write_text(TEXT)
    run("a.txt")
    first = tokens()
    assert "out/train" in run("a.txt --val-fraction 0", status=2) and tokens() == first
    shutil.rmtree("out/train")
    assert "out/val" in run("a.txt --val-fraction 0", status=2)
    os.rename("out/val", "out/.partial")
    assert "out/.partial" in run("a.txt", status=2)


@pytest.mark.parametrize("line", ["no-breaks", '{"text": "%s#"}\n' % ("a few words " * 20)])
def test_memory_does_not_grow_with_the_corpus(run, monkeypatch, line):
    monkeypatch.setattr(corpus, "CHUNK_CHARS", 1 << 12)
    monkeypatch.setattr(pieces, "PIECE_CHARS", 1 << 12)
    monkeypatch.setattr(pieces, "BATCH_CHARS", 1 << 12)
    monkeypatch.setattr(shards, "COPY_TOKENS", 1 << 12)
    size = 2_000_000
    Path("corpus").write_text("".join(line.replace("#", str(n)) for n in range(size // len(line))))
    tracemalloc.start()
    try:
        run("corpus --val-fraction 0.5")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < size / 2 and len(tokens("out/val")) > size / 3


# ---- As a program ----


def test_a_failed_write_leaves_nothing(tmp_path, text):
    done = subprocess.run(
        [sys.executable, "-B", SCRIPT, text, "--out", tmp_path / "out"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1 and "File too large" in error_line(done.stderr)
    assert not list(tmp_path.iterdir())


def test_a_cancelled_run_leaves_nothing(tmp_path):
    endless = tmp_path / "endless.gz"
    endless.write_bytes(gzip.compress(b"word " * 200000) * 1000)
    argv = [sys.executable, SCRIPT, endless, "--out", tmp_path / "out"]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert select.select([process.stderr], [], [], 120)[0]  # the progress bar
            process.terminate()
            assert "error: interrupted" in process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == 1 and list(tmp_path.iterdir()) == [endless]


# Runs prepare with a signal whose exception a library hides, as Python's file objects can.
HIDING = """
import signal
from context_tools import corpus, prepare

def hiding(*arguments, **options):
    try:
        signal.raise_signal(signal.{name})
    except KeyboardInterrupt:
        {instead}
    return original(*arguments, **options)

def reading(*arguments):
    for item in read_items(*arguments):
        print("read an item")
        yield item

signal.signal(signal.SIGINT, signal.default_int_handler)
original, {function} = {function}, hiding
read_items, prepare.read_items = prepare.read_items, reading
prepare.main()
"""


@pytest.mark.parametrize(
    "function, name, instead, flags",
    [
        ("corpus.xopen", "SIGTERM", "pass", []),
        ("corpus.xopen", "SIGINT", "raise SystemError", []),
        ("corpus.xopen", "SIGTERM", "raise SystemError", ["--skip-bad"]),
        ("prepare.hold_out", "SIGINT", "pass", []),
    ],
)
def test_a_hidden_signal_still_cancels(tmp_path, function, name, instead, flags):
    (source := tmp_path / "text.txt").write_text(TEXT)
    program = HIDING.format(function=function, name=name, instead=instead)
    argv = [sys.executable, "-c", program, source, "--out", tmp_path / "out", *flags]
    output = script(argv, 1, cwd=ROOT / "scripts", timeout=60)
    assert "error: interrupted" in output and list(tmp_path.iterdir()) == [source]
    assert ("read an item" in output) == (function == "prepare.hold_out")


def prepare_with_signals(tmp_path, monkeypatch, *functions):
    """Each function, given as its owner and its name, gets SIGTERM as it begins."""

    def signalled(original):
        def call(*arguments, **options):
            signal.raise_signal(signal.SIGTERM)
            return original(*arguments, **options)

        return call

    (source := tmp_path / "text.txt").write_text(TEXT * 100)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", ["prepare", str(source), "--out", str(tmp_path / "out")])
        for owner, name in functions:
            patch.setattr(owner, name, signalled(getattr(owner, name)))
        tool.main()


def test_a_second_signal_does_not_stop_the_clean_up(tmp_path, monkeypatch):
    with pytest.raises(SystemExit, match="1"):
        prepare_with_signals(tmp_path, monkeypatch, (tool, "hold_out"), (shutil, "rmtree"))
    assert not (tmp_path / "out").exists()


def test_a_signal_during_the_last_renames_is_too_late(tmp_path, monkeypatch):
    prepare_with_signals(tmp_path, monkeypatch, (Path, "rename"))
    assert sorted(os.listdir(tmp_path / "out")) == ["train", "val"]


def test_an_error_in_the_summary_does_not_deny_the_shards(tmp_path, monkeypatch, capsys):
    def closed(*_):
        raise BrokenPipeError(32, "Broken pipe")

    monkeypatch.setattr(summary, "print_counts", closed)
    with pytest.raises(SystemExit, match="1"):
        prepare_with_signals(tmp_path, monkeypatch)
    assert error_line(capsys.readouterr().err).endswith("Broken pipe")
    assert (tmp_path / "out/train").is_dir()


def test_a_python_without_the_packages_hands_over_to_the_venv(tmp_path, text):
    for folder in ("data", "scripts"):
        shutil.copytree(SCRIPT.parent.parent / folder, tmp_path / folder, symlinks=True)
    (tmp_path / "train.c").touch()
    (tmp_path / "python3").symlink_to(shutil.which("false"))
    env = os.environ | {"PYTHONPATH": "", "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    argv = [sys.executable, "-S", tmp_path / "data/prepare.py", text, "--out", tmp_path / "out"]
    options = {"env": env, "capture_output": True, "text": True}
    assert "scripts/setup" in error_line(subprocess.run(argv, **options).stderr)

    python = tmp_path / ".venv/bin/python"
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    subprocess.run(argv, check=True, **options)
    assert bytes(tokens(tmp_path / "out/train")[1:100]) == text.read_bytes()[:99]
    assert os.access(SCRIPT, os.X_OK)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_printed_command_trains(run, text, ranks):
    write_tokenizer("t.json")
    flags = run(f"{text} --tokenizer t.json").splitlines()[-1].partition("/train ")[2]
    train(f"{flags} {SMALL} --seq-len 32 --steps 2 --out run", ranks=ranks)
    assert json.loads(Path("run/latest/config.json").read_text())["vocab_size"] == 200
    assert read_log("run")[-1]["val_loss"] < read_log("run")[0]["loss"]
