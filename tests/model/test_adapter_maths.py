"""Adapters follow PEFT's curves, have the same bits in every split, and take little memory."""

import json
import re

import numpy as np
import pytest
from curves import BF16, FP32, GOLDEN_BF16, cases
from harness import CUDA_SOURCE, REFERENCE, SHARED, passes, read_log, train
from lora import BRIEF, FIRST_A, WEIGHTS
from models import write_model
from safetensors.numpy import load_file

OWN, GOLDEN = REFERENCE / "adapters", SHARED / "golden/lora-llama"
NEEDS_SHARED = pytest.mark.skipif(not GOLDEN.is_dir(), reason="needs ../shared")
GOLDEN_RUNS = ["decay", "no_decay", "embeddings_and_norms"]
SPLITS = {1: "", 2: "--attention ulysses --fsdp all", 3: "--recompute", 4: "--dp 2 --fsdp 2"}


def follows(folder, name, out, backend, ranks, tolerances):
    want = cases(folder)[name]
    flags = f"--init {folder / want['adapter']} --base {folder / want.get('model', 'model')}"
    flags += f" --data {folder / want['data']} --out {out} {want['flags']} {SPLITS[ranks]}"
    train(flags + " --lora-embeddings yes" * bool(want["also_trained"]), backend, ranks)
    got = {key: [step[key] for step in read_log(out)] for key in ("loss", "grad_norm")}
    assert got["loss"] == pytest.approx(want["loss"], abs=tolerances[0], rel=0)
    assert got["grad_norm"] == pytest.approx(want["grad_norm"], abs=0, rel=tolerances[1])


@pytest.mark.parametrize("backend", ["cpu", *CUDA_SOURCE])
@pytest.mark.parametrize("name, ranks", [("mistral", 1), ("qwen2", 1), ("qwen3", 2)])
def test_it_follows_peft(tmp_path, name, ranks, backend):
    """Only q_proj and v_proj; a tied head beside frozen biases; and an untied one with rsLoRA."""
    follows(OWN, name, tmp_path, backend, ranks, FP32 if backend == "cpu" else BF16)


@NEEDS_SHARED
@pytest.mark.parametrize("ranks", SPLITS)
@pytest.mark.parametrize("name", GOLDEN_RUNS)
def test_curves_that_were_made_elsewhere(tmp_path, name, ranks):
    follows(GOLDEN, name, tmp_path, "cpu", ranks, FP32)


@NEEDS_SHARED
@pytest.mark.parametrize("backend", CUDA_SOURCE)
@pytest.mark.parametrize("name", GOLDEN_RUNS)
def test_the_same_curves_in_bf16(tmp_path, name, backend):
    follows(GOLDEN, name, tmp_path, backend, 1, GOLDEN_BF16)


@pytest.mark.parametrize("backend, rank", [("cpu", 3), ("emu", 8)])
def test_a_new_adapter_starts_at_the_loss_of_its_base(text, tmp_path, backend, rank):
    flags = f"--init {write_model(tmp_path / 'base')} --data {text} {BRIEF} --steps 1 --lr 1e-2"
    train(f"{flags} --out {tmp_path}/whole", backend)
    train(f"{flags} --out {tmp_path}/adapter --lora {rank}", backend)
    assert read_log(tmp_path / "adapter")[0]["loss"] == read_log(tmp_path / "whole")[0]["loss"]


def test_a_new_a_is_uniform_and_its_first_step_is_decay_alone(text, tmp_path):
    """While B is zero, A has no gradient."""
    flags = f"--init {write_model(tmp_path / 'base')} --data {text} {BRIEF} --steps 1 --lora 16"
    train(f"{flags} --lr 1e-30 --out {tmp_path}/still")
    train(f"{flags} --lr 0.1 --weight-decay 0.5 --out {tmp_path}/moved")
    new, moved = (load_file(tmp_path / run / "latest" / WEIGHTS) for run in ("still", "moved"))
    for name, values in new.items():
        if "lora_A" in name:
            spread = np.quantile(values * values.shape[1] ** 0.5, [0, 0.25, 0.5, 0.75, 1])
            assert spread == pytest.approx([-1, -0.5, 0, 0.5, 1], abs=0.15)
            assert np.abs(spread).max() <= 1
            np.testing.assert_allclose(moved[name], 0.95 * values, rtol=1e-6)
        else:
            assert np.abs(values).max() < 1e-20 and moved[name].any()
    assert not np.array_equal(new[FIRST_A], new[FIRST_A.replace("q_proj", "k_proj")])


@pytest.mark.parametrize("backend", CUDA_SOURCE)
def test_a_small_update_is_not_rounded_away(backend):
    assert passes("test_ops", "adapter", backend)


CPU_SPLITS = [
    (2, "--attention ulysses --fsdp all --recompute"),
    (3, "--attention ring --fsdp all --offload"),
    (4, "--attention ulysses --dp 2 --fsdp 2"),
]


@pytest.mark.parametrize(
    "backend, bitwise, embeddings, splits",
    [
        ("cpu", "3x2", "no", CPU_SPLITS),
        ("cpu", "3x2", "yes", CPU_SPLITS),
        ("emu", "1x2", "no", [(2, "--attention ulysses --fsdp all --offload")]),
        ("emu", "2", "yes", [(2, "--dp 2 --fsdp all")]),
    ],
    ids=["cpu", "cpu-embeddings", "emu", "emu-embeddings"],
)
def test_one_hash(text, tmp_path, backend, bitwise, embeddings, splits):
    def bits(out):
        files = (WEIGHTS, "adamw.mean", "adamw.variance")
        log = [(step["loss"], step["grad_norm"]) for step in read_log(out)]
        return log, [(out / "latest" / name).read_bytes() for name in files]

    flags = f"--init {REFERENCE}/qwen2 --data {text} {BRIEF} --lora 8 --batch 2 --steps 3 --lr 1e-2"
    flags += f" --bitwise {bitwise} --lora-embeddings {embeddings}"
    train(f"{flags} --out {tmp_path}/one", backend)
    for n, (ranks, split) in enumerate(splits):
        out = tmp_path / str(n)
        train(f"{flags} {split} --out {out}" + " --stop-after 2" * (n == 0), backend, ranks)
        if n == 0:  # one rank goes on
            train(f"--out {out} --resume --attention ring --fsdp 1 --dp 1", backend)
        assert bits(out) == bits(tmp_path / "one"), split


def test_an_8b_model_fits_one_h100_at_600k():
    flags = "--plan 1 --gpu h100 --model 8b --lora 32"
    state = re.search(r"([\d.]+) GiB of weights", train(f"{flags} --seq-len 1k").stdout)
    assert 8.03e9 * 2 / 2**30 < float(state[1]) <= 17
    assert json.loads(train(f"{flags} --seq-len 600k --json").stdout)["fits"]
