"""Tokens that are inputs but no targets, and the note in the header of a packed .npy file."""

import json

import numpy as np
import pytest
from curves import BF16, FP32
from harness import CUDA_SOURCE, SMALL, read_log, refused, train
from masks import EXPECTED, LLAMA, text_ids, write_masked

QUICK = f"{SMALL} --seq-len 32 --steps 1"


def follows_transformers(scratch, name, ranks, flags, backend="cpu", dtype="<i4"):
    """Returns the log and the weights."""
    want, out = EXPECTED[f"train {name}"], scratch / f"run-{ranks}"
    data = write_masked(scratch / "masked.npy", dtype)
    train(f"--init {LLAMA} --data {data} --out {out} {want['flags']} {flags}", backend, ranks)
    losses, norms = ([step[key] for step in read_log(out)] for key in ("loss", "grad_norm"))
    loss_error, norm_error = FP32 if backend == "cpu" else BF16
    assert [loss is None for loss in losses] == [loss == 0 for loss in want["loss"]]  # no targets
    assert [loss or 0 for loss in losses] == pytest.approx(want["loss"], abs=loss_error, rel=0)
    assert norms == pytest.approx(want["grad_norm"], abs=0, rel=norm_error)
    return losses, norms, (out / "latest/model.safetensors").read_bytes()


@pytest.mark.parametrize(
    "name, ranks, flags, dtype",
    [
        ("plain", 1, "", "<i2"),
        ("documents", 1, "--offload", "<i8"),
        ("plain", 4, "--layout contiguous", "<i4"),
        ("documents", 2, "--attention ulysses", "<i4"),
        ("documents", 2, "--dp 2", "<i4"),
        ("plain", 4, "--dp 2 --fsdp all --layout contiguous", "<i4"),
        ("documents", 6, "--attention hybrid --recompute --layout striped", "<i4"),
    ],
)
def test_ranks_windows_and_steps_with_no_target(tmp_path, name, ranks, flags, dtype):
    follows_transformers(tmp_path, name, ranks, flags, dtype=dtype)


@pytest.mark.parametrize("backend", CUDA_SOURCE)
def test_cuda_source(tmp_path, backend):
    follows_transformers(tmp_path, "documents", 2, "--layout contiguous", backend)


def test_the_same_bits_on_any_split(tmp_path):
    one, *others = (
        follows_transformers(tmp_path, "documents", ranks, f"--bitwise 4 --attention {attention}")
        for ranks, attention in [(1, "ring"), (2, "ulysses"), (4, "ring")]
    )
    assert all(other == one for other in others)


def test_the_banner_gives_the_share_of_targets(tmp_path):
    share = sum(end - begin for begin, end in EXPECTED["targets"]) / len(text_ids())
    assert (
        f"{share:.1%} are targets"
        in train(f"{QUICK} --data {write_masked(tmp_path / 'a.npy')}").stdout
    )
    np.save(tmp_path / "b.npy", text_ids())
    assert "are targets" not in train(f"{QUICK} --data {tmp_path}/b.npy").stdout


def test_a_resume_notices_another_mask(tmp_path):
    data = write_masked(tmp_path / "a.npy")
    flags = f"{SMALL} --seq-len 32 --steps 2 --data {data} --out {tmp_path}/run"
    train(f"{flags} --stop-after 1")
    tokens = np.load(data)
    tokens[7] = ~tokens[7]
    np.save(data, tokens)
    assert "data" in refused(f"{flags} --resume")


@pytest.mark.parametrize("flag", ["--data", "--val-data"])
@pytest.mark.parametrize("value", [-100, -1])
def test_labels_and_padding_are_refused(tmp_path, flag, value):
    tokens = text_ids("<i8")
    tokens[3000:3010] = value
    np.save(tmp_path / "labels.npy", tokens)
    flags = f"{QUICK} {flag} {tmp_path}/labels.npy" + " --steps 0" * (flag == "--val-data")
    assert f"{flag} {tmp_path}/labels.npy has no negative value but {value}," in refused(flags)
    tokens[-1] = ~tokens[-1]  # now they are the masked tokens 99 or 0
    np.save(tmp_path / "labels.npy", tokens)
    train(flags)


def test_labels_are_refused_beside_a_file_of_masks(tmp_path):
    write_masked(tmp_path / "a.npy")
    np.save(tmp_path / "b.npy", np.where(text_ids() == ord("a"), -100, text_ids()))
    assert "b.npy has no negative value but -100" in refused(f"{QUICK} --data {tmp_path}")


def test_a_masked_token_must_be_in_the_vocabulary(tmp_path):
    tokens = text_ids()
    tokens[9] = ~127
    np.save(tmp_path / "a.npy", tokens)
    train(f"{QUICK} --vocab 128 --data {tmp_path}/a.npy")
    error = refused(f"{QUICK} --vocab 127 --data {tmp_path}/a.npy")
    assert "token 127 (stored as -128) at offset 9" in error and "--vocab 256" in error


def write_noted(path, note, count=960):
    header = f"{{'descr': '<i4', 'fortran_order': False, 'shape': ({count},), }} # vocb {note}"
    header = (header.ljust(181) + "\n").encode()
    size = len(header).to_bytes(2, "little")
    path.write_bytes(b"\x93NUMPY\1\0" + size + header + text_ids()[:count].tobytes())
    assert np.array_equal(np.load(path), text_ids()[:count])
    return path


def test_the_note_names_the_tokenizer(tmp_path):
    data = write_noted(tmp_path / "a.npy", "300 46 f0c0ffee00c0ffee 0")
    done = train(f"{QUICK} --data {data} --doc-token 97 --out {tmp_path}/run")
    assert "the documents of --data start with 46" in done.stdout
    assert json.loads((tmp_path / "run/latest/config.json").read_text())["vocab_size"] == 300
    other = write_noted(tmp_path / "b.npy", "300 46 f1c0ffee00c0ffee 0")
    assert "different vocabularies" in refused(f"{QUICK} --data {data} --val-data {other}")


@pytest.mark.parametrize(
    "note",
    [
        "300 300 ff 0",
        "300 -1 ff 0",
        "300 46 ff -8",
        "300 46 ff 9999999999",
        "300 46",
        "300 46 ff x",
        "x",
    ],
)
def test_a_damaged_note_is_refused(tmp_path, note):
    assert "damaged note" in refused(f"{QUICK} --data {write_noted(tmp_path / 'a.npy', note)}")


def test_windows_must_not_cut_packed_runs(tmp_path):
    flags = f"{SMALL} --steps 1 --data {tmp_path}"
    write_noted(tmp_path / "b.npy", "300 46 ff 32")
    train(f"{flags} --seq-len 64")
    for seq_len in (16, 48):
        assert "b.npy is packed in runs of 32" in refused(f"{flags} --seq-len {seq_len}")
    write_noted(tmp_path / "a.npy", "300 46 ff 0", count=50)  # shifts the runs of b.npy
    assert "b.npy is packed in runs of 32" in refused(f"{flags} --seq-len 64")
