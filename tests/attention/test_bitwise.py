"""Which flags leave every bit of a run alone: its logged values and its saved weights."""

import hashlib
import itertools
import json
import re
import struct

import pytest
from harness import BACKENDS, CUDA_SOURCE, SMALL, error_line, read_log, refused, train

TWELVE_HEADS = "--layers 2 --dim 40 --heads 24 --kv-heads 12 --head-dim 6 --ffn 56"
EIGHT_HEADS = "--layers 1 --dim 32 --heads 8 --kv-heads 8 --head-dim 32 --ffn 32"
DOCUMENTS = "--doc-token 46"


@pytest.fixture
def bits(text, tmp_path):
    """bits(flags, backend, ranks) trains in a new folder, and returns the hash of the run."""
    folders = (tmp_path / f"run-{n}" for n in itertools.count())

    def train_and_hash(flags, backend="cpu", ranks=1, out=None):
        out = out or next(folders)
        train(f"--data {text} --steps 3 --warmup 1 --lr 0.01 --out {out} {flags}", backend, ranks)
        log = [(step["loss"], step["grad_norm"], step["lr"]) for step in read_log(out)]
        assert len(set(log)) == len(log) > 0
        weights = (out / "latest" / "model.safetensors").read_bytes()
        return hashlib.sha256(repr(log).encode() + weights).hexdigest()

    return train_and_hash


def assert_one_hash(bits, flags, variants, backend="cpu"):
    hashes = {(n, extra): bits(f"{flags} {extra}", backend, n) for n, extra in variants}
    assert len(set(hashes.values())) == 1, hashes


def test_threads_and_recompute_change_no_bit(bits):
    """The shapes are large enough for each op to be cut into several tasks."""
    flags = f"{SMALL} --seq-len 1300 --dim 136 --ffn 600 --steps 2"
    variants = ["--threads 1", "--threads 1", "--threads 2", "--threads 5", "--recompute"]
    assert_one_hash(bits, flags, [(1, extra) for extra in variants])


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_split_run_repeats_with_and_without_recompute(bits, backend):
    flags = f"{SMALL} --seq-len 45 --steps 2 --attention hybrid {DOCUMENTS}"
    assert_one_hash(bits, flags, [(4, ""), (4, "--threads 2"), (4, "--recompute")], backend)


def test_every_degree_and_method(bits):
    variants = [(n, "--attention ring") for n in (1, 2, 3, 4, 6, 12)]
    variants += [(n, "--attention ulysses") for n in (2, 3, 4, 6, 12)]
    variants += [
        (n, f"--attention hybrid --ulysses-degree {u}") for n, u in [(4, 2), (6, 3), (12, 4)]
    ]
    assert_one_hash(bits, f"{TWELVE_HEADS} --seq-len 192 --bitwise 12", variants)


def test_documents_padding_and_data_parallelism(bits):
    variants = [
        (1, "--threads 3"),
        (2, "--dp 2 --recompute"),
        (3, "--attention ulysses --recompute"),
        (4, "--dp 4"),
        (6, "--dp 2 --threads 2"),
        (8, "--dp 2 --attention hybrid --ulysses-degree 2"),
    ]
    flags = f"{TWELVE_HEADS} --seq-len 331 --batch 4 --bitwise 12 {DOCUMENTS}"
    assert_one_hash(bits, flags, variants)


@pytest.mark.parametrize(
    "flags", ["--layout contiguous --seq-len 5", "--layout striped --seq-len 99"]
)
def test_other_layouts(bits, flags):
    assert_one_hash(bits, f"{SMALL} --bitwise 6 {flags}", [(1, ""), (6, "--attention hybrid")])


def test_shards_longer_than_the_kernel_s_blocks(bits):
    variants = [(1, "--threads 2"), (2, "--threads 1"), (2, "--attention ulysses --threads 3")]
    assert_one_hash(bits, f"{SMALL} --seq-len 2300 --steps 1 --bitwise 2", variants)


def test_shards_with_several_chunks_of_logits(bits):
    flags = f"{SMALL} --layers 1 --dim 8 --vocab 128256 --seq-len 560 --steps 1 --bitwise 2"
    assert_one_hash(bits, flags, [(1, "--threads 2"), (2, "--threads 1")])


@pytest.mark.parametrize("backend", CUDA_SOURCE)
def test_cuda_source(bits, backend):
    variants = [
        (1, ""),
        (2, "--attention ulysses --recompute"),
        (4, "--attention ring"),
        (4, "--attention hybrid"),
        (4, "--dp 2"),
    ]
    flags = f"{SMALL} --layers 1 --seq-len 61 --steps 2 --batch 2 --bitwise 4 {DOCUMENTS}"
    assert_one_hash(bits, flags, variants, backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", ["ring", "ulysses"])
def test_the_usual_mode_does_differ(bits, backend, method):
    flags = f"{SMALL} --layers 1 --seq-len 61 --steps 2 --attention {method}"
    assert bits(flags, backend, 1) != bits(flags, backend, 2)


@pytest.mark.parametrize("layout", ["", "--layout striped", "--chunk 4"])
def test_a_resume_on_other_ranks(bits, tmp_path, layout):
    flags = f"{SMALL} --seq-len 70 --batch 2 --bitwise 4 {layout}"
    bits(f"{flags} --stop-after 1 --attention hybrid", ranks=4, out=tmp_path / "cut")
    assert bits("--resume --dp 2", ranks=2, out=tmp_path / "cut") == bits(flags)


@pytest.mark.parametrize("ranks, flags", [(4, ""), (8, "--dp 2 --batch 2")])
def test_a_degree_that_does_not_divide_is_refused(text, ranks, flags):
    line = refused(f"--data {text} {SMALL} --seq-len 64 --bitwise 6 {flags}", ranks=ranks)
    assert "--bitwise" in line
    assert re.search(r"\b1\D+2\D+3\D+6\b", line), line


# ---- Several slices to a shard ----


def splits_that_suit_2x4():
    """Every grid of 1, 2, 4 and 8 ranks with a ring of 1 or 2."""
    for ranks, dp, ring in itertools.product((1, 2, 4, 8), (1, 2, 4, 8), (1, 2)):
        if ulysses := ranks // (dp * ring):
            method = "ring" if ulysses == 1 else "ulysses" if ring == 1 else "hybrid"
            degree = f"--ulysses-degree {ulysses}" * (method == "hybrid")
            yield ranks, f"--dp {dp} --attention {method} {degree}"


def test_2x4_has_one_hash_on_every_split_that_suits(bits):
    variants = [*splits_that_suit_2x4(), (8, ""), (4, "--fsdp 2"), (8, "--dp 2 --fsdp all")]
    assert len(variants) == 16 + 3
    flags = f"{EIGHT_HEADS} --seq-len 150 --steps 2 --batch 8 --bitwise 2x4 {DOCUMENTS}"
    assert_one_hash(bits, flags, variants)


@pytest.mark.parametrize("backend", CUDA_SOURCE)
def test_2x4_in_the_cuda_source(bits, backend):
    variants = [(1, ""), (2, "--attention ring"), (4, "--dp 2 --fsdp 2"), (8, "--ulysses-degree 4")]
    flags = f"{EIGHT_HEADS} --seq-len 70 --steps 2 --batch 2 --bitwise 2x4"
    assert_one_hash(bits, flags, variants, backend)


def test_a_number_alone_means_one_slice_to_a_shard(bits):
    flags = f"{SMALL} --seq-len 150 --bitwise"
    assert bits(f"{flags} 4") == bits(f"{flags} 4X1") != bits(f"{flags} 4x2")


def test_one_shard_costs_ulysses_no_more_attention_blocks(text):
    def blocks(flag):
        flags = f"{EIGHT_HEADS} --data {text} --seq-len 640 --steps 1 --attention ulysses {flag}"
        output = train(flags, "emu", 4, env={"EMU_BLOCKS": "1"}).stdout
        return sum(map(int, re.findall(r"launched (\d+) blocks", output)))

    assert blocks("") == blocks("--bitwise 1x4") < blocks("--bitwise 4")


def test_a_resume_takes_over_the_slices_and_the_method_that_follows(bits, tmp_path):
    flags, out = f"{EIGHT_HEADS} --seq-len 70 --steps 4", tmp_path / "cut"
    bits(f"{flags} --bitwise 2x4 --ulysses-degree 2 --stop-after 1", ranks=4, out=out)
    for ranks, more, grid in [(4, "--stop-after 2", (2, 2)), (8, "", (1, 8))]:
        resumed = bits(f"{flags} --resume {more}", ranks=ranks, out=out)
        settings = json.loads((out / "run.json").read_text())
        assert (settings["grid"]["ring"], settings["grid"]["ulysses"]) == grid
    assert settings["bitwise"] == "2x4" and resumed == bits(f"{flags} --bitwise 2x4")


@pytest.mark.parametrize(
    "ranks, flags, cause, hybrid",
    [
        (4, "--attention ring", "the ring size (4)", "1, 2, 4, 8"),
        (8, "--ulysses-degree 2", "the ring size (4)", "1, 2, 4, 8"),
        (8, "--kv-heads 2 --attention ulysses", "the ring size (4)", "1, 2, 4"),
        (3, "", "the CP degree (3)", "1, 2, 4, 8"),
        (16, "", "the CP degree (16)", "1, 2, 4, 8"),
    ],
)
def test_a_split_that_does_not_suit_is_refused_with_those_that_do(ranks, flags, cause, hybrid):
    model = f"{EIGHT_HEADS} --bitwise 2x4"
    line = refused(f"{model} {flags} --plan {ranks}")
    assert cause in line and f": {hybrid} with --attention hybrid and " in line
    assert " 1, 2 with --attention ring" in line
    train(f"{model} {flags} --plan {ranks} {line.split(', use ')[1]}")
    advised = f"{model} {flags.replace('--ulysses-degree 2', '')} --attention hybrid"
    for degree in hybrid.split(", "):
        assert (
            "2 fixed (--bitwise) shards of 4 slices" in train(f"{advised} --plan {degree}").stdout
        )


def test_the_plan_and_the_advice_list_only_splits_that_suit():
    flags = f"{EIGHT_HEADS} --bitwise 2x4 --plan 8"
    assert re.findall(r" (\d) x (\d) +\d", train(flags).stdout) == [("2", "4"), ("1", "8")]
    assert refused(f"{flags} --ulysses-degree 3").endswith("these work: 4, 8")


@pytest.mark.parametrize(
    "value", ["0", "2x", "x4", "2x0", "2x-1", "2x4x2", "2*4", "2.5", "256x256"]
)
def test_a_value_of_another_form_is_refused(value):
    assert f"such as 2x8, with 16384 slices in all at most; not '{value}'" in refused(
        f"--plan 1 --bitwise {value}"
    )


@pytest.mark.parametrize("dim, alignment, holds", [(64, 128, 1), (64, 256, 0), (40, 128, 1)])
def test_a_cublas_whose_bits_depend_on_the_address_is_refused(text, dim, alignment, holds):
    flags = f"{SMALL} --dim {dim} --data {text} --seq-len 16 --steps 1"
    env = {"EMU_ALIGNMENT": str(alignment)}
    done = train(f"{flags} --bitwise 2", "emu", 2, status=1 - holds, env=env)
    assert holds or "at another address" in error_line(done.stderr)
    train(flags, "emu", env=env)


# ---- The range of the fixed point ----


def scale_tensor(path, name, factor):
    data = bytearray(path.read_bytes())
    start = 8 + struct.unpack_from("<Q", data)[0]
    first, end = json.loads(data[8:start])[name]["data_offsets"]
    form = f"<{(end - first) // 4}f"
    values = struct.unpack_from(form, data, start + first)
    struct.pack_into(form, data, start + first, *(factor * x for x in values))
    path.write_bytes(data)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_gradient_outside_the_fixed_point_range_stops_the_run(bits, text, tmp_path, backend):
    bits(f"{SMALL} --layers 1 --seq-len 16 --steps 1", out=tmp_path / "first")
    model = tmp_path / "first" / "latest"
    scale_tensor(model / "model.safetensors", "model.norm.weight", 1e6)
    scale_tensor(model / "model.safetensors", "model.embed_tokens.weight", 0.1)
    flags = f"--data {text} --init {model} --lr 1e-3 --seq-len 16 --steps 1"

    train(f"{flags} --out {tmp_path / 'usual'}", backend)
    assert 2**18 < read_log(tmp_path / "usual")[0]["grad_norm"] < float("inf")
    line = refused(f"{flags} --bitwise 2 --out {tmp_path / 'bitwise'}", backend, ranks=2, status=1)
    assert "--bitwise" in line
    assert read_log(tmp_path / "bitwise") == []
