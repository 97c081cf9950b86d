"""Token streams and windows, through test_data.c and through train."""

import gzip
import io
import json
import os
import socket
import struct
import subprocess

import numpy as np
import pytest
from harness import ENV, MPIRUN, SMALL, command, error_line, read_log, refused, run, train

PROGRAM = "tests/test_data"
TOKENS = np.random.RandomState(0).randint(0, 30000, 101)


def header(count, magic=20240520, version=1, spare=b""):
    return (struct.pack("<3I", magic, version, count) + spare).ljust(1024, b"\0")


def shard(tokens, **fields):
    return header(len(tokens), **fields) + np.asarray(tokens, "<u2").tobytes()


def wide_shard(tokens):
    return header(len(tokens), 20240801, 7) + np.asarray(tokens, "<u4").tobytes()


def records(vocab):
    return struct.pack("<4si", b"vocb", vocab)


def npy(tokens, dtype="<i4", version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, np.asarray(tokens, dtype), version)
    return file.getvalue()


def npy_claiming(shape):
    fields = f"{{'descr': '<i8', 'fortran_order': False, 'shape': {shape}, }}\n".encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(fields)) + fields + bytes(80)


def index(code, width, lengths=(100, 1), documents=True):
    """Megatron's .idx, or without documents fairseq's."""
    count, starts = len(lengths), width * np.cumsum([0, *lengths[:-1]], dtype="<i8")
    head = b"MMIDIDX\0\0" + struct.pack("<QBQ", 1, code, count)
    body = np.asarray(lengths, "<i4").tobytes() + starts.tobytes()
    if not documents:
        return head + body
    return head + struct.pack("<Q", count + 1) + body + np.arange(count + 1, dtype="<i8").tobytes()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def read(paths, windows="0", seq_len=1, vocab=0, seed=-1):
    return json.loads(run(PROGRAM, f"read {seq_len} {vocab} {seed} {windows} {paths}").stdout)


def whole(paths):
    return read(paths, seq_len=read(paths)["count"] - 1)["read"][0]


def refusal(paths, seq_len=1, vocab=0):
    return error_line(run(PROGRAM, f"read {seq_len} {vocab} -1 0 {paths}", status=2).stderr)


def picks(count, seed, first, how_many):
    return json.loads(run(PROGRAM, f"pick {count} {seed} {first} {how_many}").stdout)


# ---- Formats ----

GOOD = {
    "shard16.bin": (shard(TOKENS), "16-bit"),
    "shard32.bin": (wide_shard(TOKENS), "32-bit"),
    "shard-with-no-suffix": (shard(TOKENS), "16-bit"),
    "nanogpt.bin": (TOKENS.astype("<u2").tobytes(), "assumed to be uint16"),
    "version2.npy": (npy(TOKENS, version=(2, 0)), ".npy"),
    "version3.npy": (npy(TOKENS, version=(3, 0)), ".npy"),
    **{f"{t}.npy": (npy(TOKENS, f"<{t}"), ".npy") for t in ("i2", "u2", "i4", "u4", "i8", "u8")},
}


@pytest.mark.parametrize("name", GOOD)
def test_every_format_gives_the_same_stream(tmp_path, name):
    content, kind = GOOD[name]
    stream = read(put(tmp_path / name, content), seq_len=100)
    assert stream["read"] == [TOKENS.tolist()]
    assert kind in stream["kind"] and not stream["is_text"]
    assert stream["hash"] == reference_hash(TOKENS.tolist())


@pytest.mark.parametrize("documents", [True, False])
@pytest.mark.parametrize(("code", "dtype"), [(8, "<u2"), (4, "<i4"), (5, "<i8")])
def test_a_bin_is_what_its_index_says(tmp_path, code, dtype, documents):
    put(tmp_path / "a.bin", TOKENS.astype(dtype).tobytes())
    put(tmp_path / "a.idx", index(code, int(dtype[2]), documents=documents))
    for path in (
        tmp_path,
        tmp_path / "a.bin",
        tmp_path / "a",
        f"{tmp_path}/a.idx {tmp_path}/a.bin",
    ):
        assert read(path, seq_len=100)["read"] == [TOKENS.tolist()]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (index(4, 4, (100, 2)), "promises 102 tokens and it holds 101"),
        (index(8, 2), "longer than"),
        (index(7, 4), "unknown type 7"),
        (index(4, 4)[:45], "damaged .idx"),
        (index(4, 4)[:20], "damaged .idx"),
        (index(4, 4).replace(b"\0\1", b"\0\2", 1), "damaged .idx"),
    ],
    ids=range(6),
)
def test_an_index_that_does_not_fit(tmp_path, content, cause):
    put(tmp_path / "a.bin", TOKENS.astype("<i4").tobytes())
    put(tmp_path / "a.idx", content)
    assert cause in refusal(tmp_path)


def test_narrow_tokens_with_few_values_or_much_padding_do_not_look_wide(tmp_path):
    for tokens in (TOKENS % 4, [*TOKENS, *[0] * 5000], [0] * 300):
        assert whole(put(tmp_path / "a.bin", np.asarray(tokens, "<u2").tobytes())) == list(tokens)


def test_rows_of_a_matrix_follow_each_other(tmp_path):
    assert whole(put(tmp_path / "a.npy", npy([[1, 2, 3], [4, 5, 6]]))) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("saved", "tokens"),
    [
        (b"\xef\xbb\xbfcaf\xc3\xa9\r\n\r\nend\r\n", b"caf\xc3\xa9\n\nend\n"),
        (b"a\rb\r\r\nc\r", b"a\rb\r\nc\r"),
        (b"caf\xe9 \xef\xbb\xbf", b"caf\xe9 \xef\xbb\xbf"),
        (b'{"a": 1}\n{"a": 2}\n', b'{"a": 1}\n{"a": 2}\n'),  # named .txt, so it is meant as text
        (b"PAR1 is a gene", b"PAR1 is a gene"),
    ],
)
def test_text_is_bytes_without_bom_and_crlf(tmp_path, saved, tokens):
    stream = read(put(tmp_path / "a.txt", saved), seq_len=len(tokens) - 1)
    assert stream["read"] == [list(tokens)] and stream["count"] == len(tokens)
    assert stream["is_text"] and stream["vocab"] == 256


BAD = {
    "empty.bin": (b"", "is empty"),
    "empty.npy": (b"", "is empty"),
    "empty.txt": (b"", "is empty"),
    "only-a-bom.txt": (b"\xef\xbb\xbf", "is empty"),
    "no-tokens.bin": (shard([]), "is empty"),
    "cut-in-header.bin": (shard(TOKENS)[:500], "truncated"),
    "cut.bin": (shard(TOKENS)[:-3], "promises 101 tokens and it holds 99"),
    "cut-wide.bin": (wide_shard(TOKENS)[:-4], "promises 101 tokens and it holds 100"),
    "joined.bin": (shard(TOKENS) * 2, "longer than its header says"),
    "one-more-byte.bin": (shard(TOKENS) + b"\0", "longer than its header says"),
    "negative-count.bin": (header(2**32 - 1) + bytes(20), "promises 4294967295 tokens"),
    "wrapping-count.bin": (header(2**30 + 5, 20240801, 7) + bytes(20), "it holds 5"),
    "version.bin": (shard(TOKENS, version=2), "version 2"),
    "other-kinds-version.bin": (shard(TOKENS, version=7), "version 7"),
    "gpt2-weights.bin": (header(1024, 20240326, 3) + bytes(64), "magic number 20240326"),
    "damaged-magic.bin": (shard(TOKENS, magic=12345), "magic number 12345"),
    "vocabulary.bin": (shard(TOKENS, spare=records(-4)), "vocabulary of -4"),
    "odd.bin": (b"\1\2\3", "odd number of bytes"),
    "uint32.bin": (TOKENS.astype("<u4").tobytes(), "32-bit"),
    "int64.bin": (TOKENS.astype("<i8").tobytes(), "--token-type"),
    "padded.bin": (np.array([*TOKENS, *[0] * 900], "<u4").tobytes(), "--token-type"),
    "labels.bin": (np.array([*TOKENS * 4, *[-100] * 900], "<i4").tobytes(), "--token-type"),
    "four-letters.bin": ((TOKENS % 4).astype("<u4").tobytes(), "--token-type"),
    "alone.idx": (index(8, 2), "Megatron index"),
    "long-line": (b'{"text": "%s"}\n{"text": "b"}\n' % (b"a" * 70000), "JSON Lines"),
    "spaced-lines": (b'\n{ "text": "a" }\n\n{ "text": "b" }\n', "JSON Lines"),
    "error-page.bin": (b"<html>Not found</html>\n" * 4, "is text"),
    "float.npy": (npy(TOKENS, "<f4"), "'<f4'"),
    "big-endian.npy": (npy(TOKENS, ">i4"), "'>i4'"),
    "objects.npy": (npy([1, 2], object), "'|O'"),
    "records.npy": (npy([(1, 2)], "<i4,<i4"), "'records'"),
    "fortran.npy": (npy(np.ones((3, 4), order="F")), "Fortran"),
    "cut.npy": (npy(TOKENS)[:-4], "promises 101 tokens and it holds 100"),
    "cut-in-header.npy": (npy(TOKENS)[:9], "truncated"),
    "long-header.npy": (b"\x93NUMPY\2\0\xff\xff\xff\xff{}", "claims 4294967295 bytes"),
    "no-dict.npy": (b"\x93NUMPY\1\0\2\0{}abcd", "damaged"),
    "version.npy": (b"\x93NUMPY\x09" + npy(TOKENS)[7:], "version 9"),
    "wrapping-bytes.npy": (npy_claiming((2**61 + 10,)), "it holds 10"),
    "wrapping-shape.npy": (npy_claiming((2**32, 2**32)), "overflows"),
    "endless-shape.npy": (npy_claiming((10**30,)), "overflows"),
    "negative-shape.npy": (npy_claiming((-1, -10)), "damaged shape"),
    "words.npy": (b"1 2 3 4 5", "does not start as a .npy"),
    "utf16.txt": ("text".encode("utf-16"), "UTF-16"),
    "utf16-big.txt": ("\ufeff\u6587\u5b57".encode("utf-16-be"), "UTF-16"),
    "utf16-no-bom.txt": ("text".encode("utf-16-le"), "UTF-16"),
    "gzip.txt": (gzip.compress(b"text", mtime=0), "gzip"),
    "gzip.bin": (gzip.compress(shard(TOKENS), mtime=0), "gzip"),
    "a.parquet": (b"PAR1\x15\x04\x15\x80PAR1", "Parquet"),
    "pytorch_model.bin": (b"PK\3\4" + bytes(60), "zip"),
    "pointer.bin": (b"version https://git-lfs.github.com/spec/v1\nsize 12\n", "git lfs pull"),
    "picture.png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "no known kind (byte 8 is NUL)"),
    "a.jsonl": (b'{"text": "a"}', "data/prepare.py"),
    "lines.json": (b'{"text": "a"}\r\n{"text": "b"}\r\n', "JSON Lines"),
    "lines-with-bom.json": (b'\xef\xbb\xbf{"text": "a"}\n{"text": "b"}\n', "JSON Lines"),
}


@pytest.mark.parametrize("name", BAD)
def test_bad_file_is_refused_by_name(tmp_path, name):
    content, cause = BAD[name]
    path = put(tmp_path / name, content)
    prefix, _, problem = refusal(path).partition(str(path))
    assert prefix == "error: --data " and cause in problem


def test_text_past_the_limit_points_to_shards(tmp_path):
    put(tmp_path / "a.txt", b"a" * 100)
    os.truncate(put(tmp_path / "b.txt", b"b" * 70000), 2**30 - 99)
    line = refusal(tmp_path)
    assert "b.txt" in line and "1 GiB" in line and "--tokenizer bytes" in line


# ---- Files, folders and globs ----


def test_files_join_in_bytewise_order_however_they_are_named(tmp_path):
    names = ["10", "9", "B", "a.txt", "a/z", "b", "\u00e9"]
    for name in reversed(names):
        put(tmp_path / name, f"<{name}>".encode())
    put(tmp_path / ".hidden", b"\0")
    put(tmp_path / "a/.git/index", b"\0")
    put(tmp_path / "a/empty", b"")
    put(tmp_path / "a/only-a-bom", b"\xef\xbb\xbf")
    (tmp_path / "a/circle").symlink_to(tmp_path / "a")
    listed = " ".join(f"{tmp_path}/{name}" for name in reversed(names))
    for paths in (tmp_path, f"{tmp_path}/", f"{tmp_path}/*", listed, f"{listed} {tmp_path}/b*"):
        assert bytes(whole(paths)).decode() == "".join(f"<{name}>" for name in names)


def test_a_file_spelled_twice_is_read_once(tmp_path):
    put(tmp_path / "d/a", b"first "), put(tmp_path / "d/b", b"second")
    (tmp_path / "link").symlink_to("d")
    for again in ("d/./a", "d//b", "d/../d", "link/a", "d/*"):
        assert bytes(whole(f"{tmp_path}/d {tmp_path}/{again}")) == b"first second"


def test_a_name_that_exists_is_no_glob(tmp_path):
    put(tmp_path / "a1.txt", b"glob")
    assert bytes(whole(put(tmp_path / "a[1].txt", b"name"))) == b"name"


def test_windows_cross_file_boundaries(tmp_path):
    for number, part in enumerate(np.split(TOKENS, [1, 2, 7, 8, 14, 60])):
        put(tmp_path / f"{number}.bin", shard(part))
    stream = read(tmp_path, ",".join(map(str, range(15))), seq_len=7)
    windows = [TOKENS[7 * k : 7 * k + 8].tolist() for k in range(14)]
    assert stream["windows"] == 14 and stream["read"] == [*windows, windows[0]]
    assert stream["hash"] == reference_hash(TOKENS.tolist())


def test_more_files_than_a_process_can_map(tmp_path):
    for k in range(260):  # 260 links to 260 files; Linux allows 65,530 mappings
        put(tmp_path / f"files/{k:03}.bin", shard([k]))
        (tmp_path / f"link{k:03}").symlink_to("files")
    assert read(tmp_path / "link*", seq_len=260 * 260 - 1)["read"] == [list(range(260)) * 260]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (b"words", "mixes kinds"),
        (wide_shard(TOKENS), "mixes kinds"),
        (npy(TOKENS), "mixes kinds"),
        (shard(TOKENS, spare=records(49152)), "mixes tokenizers"),
    ],
    ids=["text", "32-bit", "npy", "tokenizer"],
)
def test_a_mix_names_both_files(tmp_path, other, cause):
    first, second = put(tmp_path / "a", shard(TOKENS)), put(tmp_path / "b", other)
    line = refusal(tmp_path)
    assert cause in line and str(first) in line and str(second) in line


def test_paths_without_data(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.txt")
    assert "matches no file" in refusal(tmp_path / "*.bin")
    assert "empty folder" in refusal(tmp_path)
    (tmp_path / "link").symlink_to("nowhere")
    assert "link to nothing" in refusal(tmp_path)
    os.mkfifo(tmp_path / "fifo")
    assert "is a pipe" in refusal(tmp_path / "fifo")


def test_validation_data_stays_out_of_training(tmp_path):
    put(tmp_path / "train/a.txt", b"for training")
    held_out = put(tmp_path / "val/a.txt", b"held out")
    assert read(f"{tmp_path}/train --val-data {tmp_path}/val")["count"] == 12
    assert "both train and val" in refusal(tmp_path)
    (tmp_path / "train/link.txt").symlink_to(held_out)
    line = refusal(f"{tmp_path}/train --val-data {tmp_path}/val")
    assert f"link.txt and --val-data {held_out} are the same file" in line


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        (b"the same text", None),
        (b"the sane text", "differs between hosts"),
        (b"the same text.", "has 14 tokens"),
        (None, "No such file"),
    ],
)
def test_ranks_must_see_the_same_tokens(tmp_path, second, cause):
    put(tmp_path / "0.txt", b"the same text")
    if second:
        put(tmp_path / "1.txt", second)
    rank = [["-np", "1", *command(PROGRAM, f"read 1 0 -1 0 {tmp_path}/{r}.txt")] for r in (0, 1)]
    argv = [*MPIRUN, *rank[0], ":", *rank[1]]
    done = subprocess.run(argv, env=ENV, capture_output=True, text=True, timeout=100)
    assert done.returncode == (2 if cause else 0), done.stderr
    if cause:
        line = error_line(done.stderr)
        assert cause in line and f"{socket.gethostname()} (rank 1)" in line


def test_a_file_cut_during_the_run_is_an_error(tmp_path):
    path = put(tmp_path / "a.bin", shard(TOKENS))
    before, after = read(path, "0,cut,0")["read"]
    assert before == TOKENS[:2].tolist() and str(path) in after and "size has changed" in after


# ---- Sizes and vocabularies ----


def sparse_file(path, start, count, markers, dtype="<u2"):
    """`start`, then `count` tokens that are zero but for `markers`, given by offset."""
    width = np.dtype(dtype).itemsize
    with path.open("wb") as file:
        file.write(start)
        file.truncate(len(start) + count * width)
        for offset, token in markers.items():
            file.seek(len(start) + offset * width)
            file.write(np.array(token, dtype).tobytes())
    return path


@pytest.mark.parametrize(
    ("name", "start", "dtype", "count"),
    [
        ("16.bin", header(2_500_000_001), "<u2", 2_500_000_001),
        ("32.bin", header(1_250_000_001, 20240801, 7), "<u4", 1_250_000_001),
        ("a.npy", npy_claiming((625_000_001,))[:-80], "<i8", 625_000_001),
        ("nanogpt.bin", b"", "<u2", 5_000_000_001),
    ],
    ids=["16-bit", "32-bit", "npy", "headerless"],
)
def test_markers_in_files_of_5_gb_and_more(tmp_path, name, start, dtype, count):
    edges = [2**bits for bits in range(28, 33) if 2**bits < count]
    markers = {at: 100 + i for i, at in enumerate(e + d for e in edges for d in (-1, 0, 1))}
    markers[count - 1] = 99
    path = sparse_file(tmp_path / name, start, count, markers, dtype)
    windows = [*(edge // 4 - k for edge in edges for k in (0, 1)), (count - 1) // 4 - 1]
    stream = read(path, ",".join(map(str, windows)), seq_len=4)
    assert (stream["count"], stream["windows"]) == (count, (count - 1) // 4)
    assert stream["read"] == [[markers.get(4 * w + i, 0) for i in range(5)] for w in windows]


@pytest.mark.parametrize(
    ("name", "content", "vocab"),
    [
        ("gpt2.bin", shard([1, 2]), 50257),
        ("gpt2.bin", shard([50256, 2]), 50257),
        ("other.bin", shard([50257, 2]), 65536),
        ("llama3.bin", wide_shard([128000, 2]), 128256),
        ("other.bin", wide_shard([151643, 2]), 151808),
        ("prepared.bin", shard([1, 2], spare=records(49152)), 49152),
        ("other-spare-words.bin", shard([1, 2], spare=struct.pack("<2i", 2, 3)), 50257),
        ("characters.bin", struct.pack("<2H", 1, 64), 256),
        ("a.npy", npy([255, 256]), 512),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_vocabulary_follows_the_data(tmp_path, name, content, vocab):
    assert read(put(tmp_path / name, content))["vocab"] == vocab


@pytest.mark.parametrize(
    ("dtype", "token"), [("<u2", 300), ("<i2", -301), ("<i8", 2**32 + 5), ("<u8", 2**64 - 1)]
)
def test_an_early_token_outside_the_vocabulary_is_refused(tmp_path, dtype, token):
    put(tmp_path / "a.npy", npy([299] * 10, dtype))
    path = put(tmp_path / "b.npy", npy([1, 2, 3, token], dtype))
    line = refusal(tmp_path, vocab=300)
    shown = f"{~token} (stored as {token})" if token < 0 else token
    assert f"{path} has token {shown} at offset 3, outside the vocabulary of 300" in line
    assert ("--vocab 512 " in line) == (token in (300, ~300))


def test_a_late_token_outside_the_vocabulary_comes_back_from_the_read(tmp_path):
    path = sparse_file(tmp_path / "a.bin", header(3_000_000), 3_000_000, {2_000_001: 300})
    good, bad = read(path, "999999,1000000", seq_len=2, vocab=300)["read"]
    assert good == [0, 0, 0] and f"{path} has token 300 at offset 2000001" in bad


def test_short_data_names_a_length_that_works(tmp_path):
    path = put(tmp_path / "a.bin", shard(TOKENS))
    assert "--seq-len 100 or less" in refusal(path, seq_len=101)
    assert read(path, seq_len=100)["windows"] == 1
    assert refusal(put(tmp_path / "a.txt", b"a")).endswith("give more data")


# ---- The order and the hash, which checkpoints depend on ----


def reference_hash(tokens):
    """Of a stream that is short enough to be its own sample."""
    x = len(tokens)
    for token in tokens:
        x = (x + (token + 1) * 0x9E3779B97F4A7C15) % 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        x ^= x >> 31
    return f"{x:016x}"


def test_hash_of_a_long_stream_never_changes(tmp_path):
    tokens = np.arange(5_000_003) % 50021
    path = put(tmp_path / "a.bin", shard(tokens))
    pinned = "d68ae660019ddd05"
    assert read(path)["hash"] == pinned
    tokens[-1] += 1
    assert read(put(path, shard(tokens)))["hash"] != pinned


def test_order_never_changes():
    assert picks(10, 0, 0, 20) == [3, 6, 5, 7, 4, 2, 0, 9, 1, 8, 0, 9, 3, 4, 2, 5, 1, 6, 8, 7]
    assert picks(1000003, 42, 1000001, 4) == [612512, 304595, 486011, 884514]
    assert picks(2**40 + 1, 2**62, 2**50, 2) == [868219330466, 451482731788]


@pytest.mark.parametrize("count", [1, 2, 3, 17, 63, 64, 65, 256, 257, 5000])
def test_each_epoch_is_a_new_permutation(count):
    epochs = [*np.reshape(picks(count, 5, 0, 3 * count), (3, count)), picks(count, 6, 0, count)]
    assert all(sorted(epoch) == list(range(count)) for epoch in epochs)
    assert count < 17 or len({tuple(epoch) for epoch in epochs}) == 4


def test_every_window_is_as_likely_in_every_place():
    count, epochs = 10, 4000
    order = np.reshape(picks(count, 0, 0, count * epochs), (epochs, count))
    seen = np.array([np.bincount(place, minlength=count) for place in order.T])
    chi_square = ((seen - epochs / count) ** 2 / (epochs / count)).sum()
    assert chi_square < 160  # a fair shuffle gives 90, give or take 14


def test_shuffled_reads_follow_the_picks(tmp_path):
    stream = read(put(tmp_path / "a.bin", shard(TOKENS)), "0,1,2,10", seq_len=10, seed=3)
    order = picks(10, 3, 0, 11)
    assert stream["read"] == [TOKENS[10 * order[n] :][:11].tolist() for n in (0, 1, 2, 10)]


# ---- Through train ----


def losses(data, out, flags="", ranks=1):
    train(f"{SMALL} --vocab 256 --seq-len 32 --data {data} --out {out} {flags}", ranks=ranks)
    return [step["loss"] for step in read_log(out)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_text_and_its_shards_train_alike(tmp_path, text, ranks):
    tokens = np.frombuffer(text.read_bytes(), np.uint8)
    windows = put(tmp_path / "windows.txt", b"\xef\xbb\xbf" + bytes(tokens).replace(b"\n", b"\r\n"))
    for number, part in enumerate(np.array_split(tokens, 900)):
        put(tmp_path / f"shards/{number:03}.bin", shard(part))
    expected = losses(windows, tmp_path / "a", "--steps 3", ranks)
    assert losses(tmp_path / "shards/*.bin", tmp_path / "b", "--steps 3", ranks) == expected


def test_token_type_reads_bare_tokens_under_any_name(tmp_path):
    tokens = TOKENS % 256
    expected = losses(put(tmp_path / "a.bin", shard(tokens)), tmp_path / "out", "--steps 2")
    files = {"uint16": "a.ds", "uint32": "a.npy", "int32": "a.bin", "int64": "a"}
    put(tmp_path / "uint16/a.ds.index", bytes(8))
    put(tmp_path / "uint16/a.ds.metadata", b"gpt2|2\n101\n")
    for name, file in files.items():
        put(tmp_path / name / file, tokens.astype(name).tobytes())
        flags = f"--steps 2 --token-type {name}"
        assert losses(tmp_path / name, tmp_path / f"out-{name}", flags) == expected
    assert losses(tmp_path / "a.bin", tmp_path / "header", flags) == expected


@pytest.mark.parametrize("start", [b"\x1f\x8b\x08\x01", struct.pack("<I", 20240326), b"text"])
def test_no_guess_overrides_the_token_type(tmp_path, start):
    path = put(tmp_path / "a.bin", start + b"that could be anything" * 10)
    refused(f"--data {path}")
    train(f"{SMALL} --seq-len 8 --steps 1 --data {path} --token-type uint16")


def test_a_token_file_takes_no_address_space(tmp_path):
    path = sparse_file(tmp_path / "a.bin", b"", 10**10, {})
    argv = command("train", f"{SMALL} --seq-len 32 --steps 1 --threads 1 --data {path}")
    limited = ["sh", "-c", 'ulimit -v 8000000 && exec "$@"', "sh", *argv]
    done = subprocess.run(limited, env=ENV, capture_output=True, text=True, timeout=100)
    if "AddressSanitizer" in done.stderr:
        pytest.skip("the sanitizer itself needs more address space")
    assert done.returncode == 0 and "10000000000 tokens" in done.stdout, done.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_training_reads_the_far_end_of_5_gb(tmp_path, ranks):
    count = 2_500_000_000
    seed = next(s for s in range(100) if 32 * picks((count - 1) // 32, s, 0, 1)[0] > 2**31)
    start = 32 * picks((count - 1) // 32, seed, 0, 1)[0]
    window = TOKENS[:33] % 256
    big = sparse_file(tmp_path / "big.bin", header(count), count, {start: window})
    flags = f"--steps 1 --seed {seed}"
    expected = losses(put(tmp_path / "small.bin", shard(window)), tmp_path / "a", flags, ranks)
    assert losses(big, tmp_path / "b", flags, ranks) == expected


@pytest.mark.parametrize("ranks", [1, 2])
def test_train_refuses_bad_data_once(tmp_path, text, ranks):
    path = put(tmp_path / "a.bin", shard(TOKENS)[:-2])
    assert f"--data {path} is truncated" in refused(f"--data {path}", ranks=ranks)
    assert "same file" in refused(f"--data {text} --val-data {text}", ranks=ranks)


@pytest.mark.parametrize(("ranks", "split"), [(1, ""), (2, ""), (2, "--dp 2")])
def test_train_stops_at_a_late_token_outside_the_vocabulary(tmp_path, ranks, split):
    count = 32_000_001
    offset = 32 * picks(count // 32, 0, 3, 1)[0] + 5  # in the second window of the second step
    assert offset > 2**20
    path = sparse_file(tmp_path / "a.bin", header(count), count, {offset: 256})
    flags = f"{SMALL} --vocab 256 --seq-len 32 --batch 2 --steps 3 --data {path} {split}"
    assert f"{path} has token 256 at offset {offset}," in refused(flags, ranks=ranks, status=2)
