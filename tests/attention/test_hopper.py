"""The Hopper kernels, and the parts of the emulator that they need."""

import hashlib
import json
import re
import subprocess
from functools import reduce

import pytest
from harness import BUILD, ENV, REFERENCE, ROOT, SHARED, command, read_log, run, train

HOPPER = {"EMU_ARCH": "90"}
GPUS = subprocess.getoutput("nvidia-smi --query-gpu=compute_cap --format=csv,noheader")
ON_GPU = pytest.mark.skipif(not GPUS.startswith("9.0"), reason="no NVIDIA Hopper GPU here")
BACKENDS = ["emu", pytest.param("cuda", marks=ON_GPU)]
MODEL = "--layers 1 --dim 32 --heads 2 --kv-heads 2 --head-dim 64 --ffn 32 --kernels hopper"


def attention(groups, backend, ranks=1, seed=0):
    env = HOPPER | {"EMU_SEED": str(seed), "EMU_BANKS": "2" if groups == "pipes" else "0"}
    output = run("tests/test_attention", f"small hopper {groups}", backend, ranks, env=env).stdout
    return re.search(r"^[1-9]\d* cases, 0 failed .* hash (\w+)$", output, re.MULTILINE)[1]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "groups, ranks",
    [("flash", 1), ("stretches", 1), ("layouts edges windows grids heads growth pieces random", 2)],
)
def test_attention_against_fp64(groups, ranks, backend):
    attention(groups, backend, ranks)


@pytest.mark.parametrize("backend", BACKENDS)
def test_pipes_are_right_and_give_one_hash_in_any_order(backend):
    first = attention("pipes", backend)
    assert all(attention("pipes", backend, seed=seed) == first for seed in (1, 2))


@pytest.mark.parametrize("backend", BACKENDS)
def test_bitwise_gives_one_hash_over_ranks_and_schedules(tmp_path, text, backend):
    hashes = set()
    for seed, (ranks, method) in enumerate([(1, "ring"), (2, "ring"), (2, "ulysses")]):
        out = tmp_path / str(seed)
        flags = f"{MODEL} --data {text} --seq-len 700 --steps 2 --bitwise 2 --attention {method}"
        train(f"{flags} --out {out}", backend, ranks, env=HOPPER | {"EMU_SEED": str(seed)})
        curve = repr([(step["loss"], step["grad_norm"]) for step in read_log(out)])
        weights = (out / "latest/model.safetensors").read_bytes()
        hashes.add(hashlib.sha256(curve.encode() + weights).hexdigest())
    assert len(hashes) == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_training_follows_transformers(tmp_path, backend):
    want = json.loads((REFERENCE / "expected.json").read_text())["documents"]
    flags = f"--init {REFERENCE}/llama --data {REFERENCE}/text.txt {want['flags']} --stop-after 2"
    flags += f" --attention ulysses --out {tmp_path}"
    assert "\nkernels  hopper, " in train(flags, backend, 2, env=HOPPER).stdout
    assert json.loads((tmp_path / "run.json").read_text())["kernels"] == "hopper"
    log = read_log(tmp_path)
    assert [step["loss"] for step in log] == pytest.approx(want["loss"][:2], abs=1e-2, rel=0)
    assert [step["grad_norm"] for step in log] == pytest.approx(want["grad_norm"][:2], rel=3e-2)


@pytest.mark.parametrize("kernels", ["portable", "hopper"])
@pytest.mark.parametrize("mask", ["1024 0", "0 1024"], ids=["documents", "sliding window"])
def test_blocks_grow_with_the_length_and_not_its_square(mask, kernels):
    def blocks(tokens):
        env = HOPPER | {"EMU_BLOCKS": "2"}
        output = run("tests/emu_launches", f"{tokens} {mask} {kernels}", "emu", env=env).stdout
        return int(re.search(r"launched (\d+) blocks", output)[1])

    assert 3.9 <= blocks(64 << 10) / blocks(16 << 10) <= 4.4


@pytest.mark.parametrize(
    "said, builds",
    [
        ("", True),
        ("ptxas info    : (C7510) Potential Performance Loss: wgmma are serialized", False),
        ("ptxas warning : Registers are spilled to local memory in function 'f'", False),
    ],
    ids=["clean", "serialised", "spill"],
)
def test_the_build_fails_on_what_ptxas_only_mentions(tmp_path, said, builds):
    nvcc, target = tmp_path / "nvcc", tmp_path / "tuning/0/hopper.o"
    nvcc.write_text(f'#!/bin/sh\necho "{said}" >&2; touch {target}\n')
    nvcc.chmod(0o755)
    make = ["make", "-sC", ROOT, "BACKEND=cuda", f"BUILD={tmp_path}", f"NVCC={nvcc}", target]
    done = subprocess.run(make, capture_output=True, text=True)
    assert (done.returncode == 0, target.exists()) == (builds, builds)
    assert builds or "HOPPER=0" in done.stderr


@pytest.mark.skipif(not (BUILD / "cuda/train").exists(), reason="no nvcc, so no CUDA build")
def test_only_the_hopper_kernels_need_a_hopper():
    for path in (BUILD / "cuda").glob("[amr]*/**/*.cu.o"):
        found = set(re.findall(rb"-arch sm_(\w+)", path.read_bytes()))
        assert (found == {b"90a"}) if "hopper" in path.parts else (b"90a" not in found), path


# ---- The emulator ----


@pytest.mark.parametrize(
    "flaw, report",
    [
        ("", ""),
        ("no_ticket", "deadlock"),
        ("count", "deadlock"),
        ("no_init", "no init"),
        ("unseen", "no wait has seen"),
    ],
)
def test_blocks_and_warps_wait_for_each_other(flaw, report):
    done = run("tests/emu_selftest", f"relay {flaw}", "emu", status=70 if flaw else 0, env=HOPPER)
    assert report in done.stderr


@pytest.mark.skipif(not (SHARED / "wgmma-vectors.json").exists(), reason="needs ../shared")
def test_the_emulators_maps_are_those_of_cute():
    vectors = json.loads((SHARED / "wgmma-vectors.json").read_text())
    questions = [(f"{r['map']} {r['count']} 0 0", r["hash"]) for r in vectors["registers"]]
    for tile in vectors["operands"]:
        shape = f"{tile['tnsp']} {tile['extent']}"
        questions += [(f"operand {int(s['desc'], 16)} {shape}", s["hash"]) for s in tile["steps"]]
    for tile in vectors["tma"]:
        shape = f"{tile['encode']['swizzle']} {tile['encode']['boxDim'][1]}"
        questions += [(f"box {copy['dst']} {shape}", copy["hash"]) for copy in tile["copies"]]
    lines, hashes = zip(*questions, strict=True)
    argv = command("tests/emu_selftest", "maps", "emu")
    answers = subprocess.check_output(argv, input="\n".join(lines), env=ENV, text=True).splitlines()
    found = [reduce(lambda h, v: (h * 1000003 + int(v)) % 2**32, a.split(), 0) for a in answers]
    assert found == list(hashes) and len(found) == 11 + 255 + 9
