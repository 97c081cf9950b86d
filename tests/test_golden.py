"""Training curves against those of transformers and PyTorch's AdamW in float64."""

import json

import pytest
from harness import CUDA_SOURCE, REFERENCE, SHARED, read_log, train

GOLDEN = SHARED / "golden/small"
NEEDS_SHARED = pytest.mark.skipif(not GOLDEN.is_dir(), reason="needs ../shared")

# Loss, absolute, and gradient norm, relative. PyTorch itself is off by 6e-7 and 1e-6 in fp32 and
# by 1e-3 and 4e-3 in bf16. Losing the dK of half the sequence gives 7e-3 and 1e-1.
FP32, BF16 = (2e-5, 1e-4), (1e-2, 3e-2)
LAYOUTS = ["zigzag", "contiguous", "striped"]

PLAIN = [(1, ""), (2, "--attention ulysses")] + [
    (ranks, f"--layout {layout}") for ranks in (2, 4, 8) for layout in LAYOUTS
]
BOTH = [
    (3, "--attention hybrid"),
    (5, "--attention hybrid --recompute"),
    (6, "--attention hybrid"),
    (6, "--attention hybrid --dp 2 --recompute --layout contiguous"),
    (4, "--attention ulysses --dp 2"),
    (1, "--bitwise 4 --layout striped"),
    (6, "--attention hybrid --bitwise 6 --chunk 5"),
]
CUDA_SAMPLE = [
    ("plain", 2, "--attention ring"),
    ("plain", 2, "--attention ulysses"),
    ("documents", 3, "--recompute --bitwise 3"),
    ("documents", 4, "--attention hybrid --dp 2"),
]


def follows_the_curve(out, name, ranks, flags, backend, folder=REFERENCE):
    want = json.loads((folder / "expected.json").read_text())[name]
    inputs = f"--init {folder / want.get('model', 'model')} --data {folder / want['data']}"
    train(f"{inputs} --out {out} {want['flags']} {flags}", backend, ranks)
    got = {key: [step[key] for step in read_log(out)] for key in ("loss", "grad_norm", "lr")}
    loss_error, norm_error = FP32 if backend == "cpu" else BF16
    assert got["loss"] == pytest.approx(want["loss"], abs=loss_error, rel=0)
    assert got["grad_norm"] == pytest.approx(want["grad_norm"], abs=0, rel=norm_error)
    assert got["lr"] == pytest.approx(want["lr"], abs=0, rel=1e-12)


@pytest.mark.parametrize("ranks, flags", PLAIN)
def test_layouts(tmp_path, ranks, flags):
    follows_the_curve(tmp_path, "plain", ranks, flags, "cpu")


@pytest.mark.parametrize("name", ["plain", "documents"])
@pytest.mark.parametrize("ranks, flags", BOTH)
def test_grids(tmp_path, name, ranks, flags):
    follows_the_curve(tmp_path, name, ranks, flags, "cpu")


@pytest.mark.parametrize("backend", CUDA_SOURCE)
@pytest.mark.parametrize("name, ranks, flags", CUDA_SAMPLE)
def test_cuda_source(tmp_path, name, ranks, flags, backend):
    follows_the_curve(tmp_path, name, ranks, flags, backend)


@NEEDS_SHARED
@pytest.mark.parametrize("backend", ["cpu", *CUDA_SOURCE])
@pytest.mark.parametrize("name, ranks, flags", CUDA_SAMPLE)
def test_curves_that_were_made_elsewhere(tmp_path, name, ranks, flags, backend):
    follows_the_curve(tmp_path, name, ranks, flags, backend, GOLDEN)
