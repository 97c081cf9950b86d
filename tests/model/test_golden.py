"""Training curves against those of transformers and PyTorch's AdamW in float64."""

import pytest
from curves import follows_the_curve
from harness import CUDA_SOURCE, SHARED

GOLDEN = SHARED / "golden/small"
NEEDS_SHARED = pytest.mark.skipif(not GOLDEN.is_dir(), reason="needs ../shared")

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
