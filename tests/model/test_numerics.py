"""Runs the C tests of kernels, layouts, attention and the model, on every back end."""

import re

import pytest
from harness import CUDA, CUDA_SOURCE, run

# glibc then fills new memory with -1.7e38, so that a read of what was never written shows.
DIRTY_MEMORY = {"MALLOC_PERTURB_": "1"}
FULL_SIZE = ["cpu", CUDA]
SPLIT_ATTENTION = "ulysses layouts edges windows grids heads growth pieces random"


def passes(program, arguments, backend, ranks=1):
    """Returns the hash of all that rank 0 computed."""
    output = run(f"tests/{program}", arguments, backend, ranks, env=DIRTY_MEMORY).stdout
    summary = re.search(r"^([1-9]\d*) cases, 0 failed .* hash (\w+)$", output, re.MULTILINE)
    assert summary, output
    return summary[2]


@pytest.mark.parametrize("backend", FULL_SIZE)
@pytest.mark.parametrize("program, groups", [("test_ops", ""), ("test_attention", "flash")])
def test_kernels_are_right_and_threads_change_no_bit(program, groups, backend):
    one, three = (passes(program, f"{groups} threads={n}", backend) for n in (1, 3))
    assert one == three


@pytest.mark.parametrize("program, groups", [("test_ops", ""), ("test_attention", "flash")])
def test_emulated_kernels(program, groups):
    passes(program, f"small {groups}", "emu")


@pytest.mark.parametrize("backend", ["cpu", *CUDA_SOURCE])
def test_gaps_in_the_spans_and_rows_past_16k(backend):
    passes("test_attention", "pipes stretches", backend)


@pytest.mark.parametrize("backend", ["cpu", "emu"])
def test_layouts(backend):
    passes("test_layout", "small", backend)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4, 6])
def test_split_attention(ranks):
    passes("test_attention", f"{SPLIT_ATTENTION} seed={ranks}", "cpu", ranks)


@pytest.mark.parametrize("backend", CUDA_SOURCE)
@pytest.mark.parametrize("ranks, groups", [(2, SPLIT_ATTENTION), (4, "grids heads"), (8, "growth")])
def test_split_attention_in_bf16(ranks, groups, backend):
    passes("test_attention", f"small {groups}", backend, ranks)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_model(ranks):
    passes("test_model", f"seed={ranks}", "cpu", ranks)


@pytest.mark.parametrize("backend", CUDA_SOURCE)
@pytest.mark.parametrize(
    "ranks, groups",
    [
        (1, "differences families rope optimizer"),
        (2, "zero isolation random"),
        (3, "layouts"),
        (4, "grids"),
    ],
)
def test_model_in_bf16(ranks, groups, backend):
    passes("test_model", f"small {groups}", backend, ranks)


def test_a_mistyped_group_is_not_a_pass():
    assert "matmul" in run("tests/test_ops", "matmull", status=2).stderr
