"""Runs the C tests of attention's kernels, layouts and schedules, on every back end."""

import pytest
from harness import CUDA, CUDA_SOURCE, passes

SPLIT_ATTENTION = "ulysses layouts edges windows grids heads growth pieces random"


@pytest.mark.parametrize("backend", ["cpu", CUDA])
def test_kernels_are_right_and_threads_change_no_bit(backend):
    one, three = (passes("test_attention", f"flash threads={n}", backend) for n in (1, 3))
    assert one == three


def test_emulated_kernels():
    passes("test_attention", "small flash", "emu")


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
