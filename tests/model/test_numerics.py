"""Runs the C tests of the ops and the model, on every back end."""

import pytest
from harness import CUDA, CUDA_SOURCE, passes, run


@pytest.mark.parametrize("backend", ["cpu", CUDA])
def test_kernels_are_right_and_threads_change_no_bit(backend):
    one, three = (passes("test_ops", f"threads={n}", backend) for n in (1, 3))
    assert one == three


def test_emulated_kernels():
    passes("test_ops", "small", "emu")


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
