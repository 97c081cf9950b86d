"""The emulator accepts right programs and reports wrong ones: see tests/emu/selftest."""

import subprocess

import pytest
from harness import ENV, command, run

PROGRAM = "tests/emu_selftest"
FAULT, WRONG = 70, 1  # exit statuses: the emulator objects, or the program finds a wrong result
UNREACHED = "some thread never reaches"

RIGHT = "launch memory lambda block block_order turns warp rounding tensor_core streams"
RIGHT += " host_buffers gemm"

# Reported under any seed. None stands for a wrong result.
FLAWS = {
    "launch no_opt_in": "past the kernel's 49152",
    "launch opt_in": "99 KiB",
    "launch shared": "past the kernel's 101376",
    "launch threads": "1025 threads",
    "launch empty": "grid of 0 x",
    "launch tall": "grid of 1 x 65536",
    "memory unwritten": None,
    "memory host_reads": "the host touched device memory",
    "memory host_pointer": "argument is not device memory",
    "lambda host_pointer": "argument is not device memory",
    "memory freed": "use of freed memory",
    "memory freed_twice": "not a live device allocation",
    "memory read_after": "out of bounds: byte 32 of 32",
    "memory read_before": None,
    "memory write_after": "write out of bounds",
    "memory write_before": "write out of bounds",
    "memory long_copy": "source is out of bounds",
    "block unwritten": None,
    "block no_wait": None,
    "block early_return": UNREACHED,
    "block other_barrier": UNREACHED,
    "block misaligned_to": "misaligned shared address",
    "block misaligned_from": "cp.async is misaligned",
    "block copy_after": "out of bounds of shared memory",
    "block source_after": "cp.async is out of bounds",
    "block read_after": "access out of bounds",
    "block write_before": "write out of bounds",
    "warp lane_leaves": UNREACHED,
    "warp half_warp": "warp op on 16 lanes",
    "warp mask": "full masks",
    "warp no_syncwarp": None,
    "tensor_core misaligned": "misaligned shared address",
    "tensor_core load_after": "out of bounds of shared memory",
    "host_buffers pinned_reused": None,
    "host_buffers no_sync": None,
    "host_buffers wrong_kind": "destination is not device memory",
    "gemm unwritten": None,
    "gemm stride": "7 x 3, with a leading dimension of 3",
    "gemm types": "mix of types",
    "gemm long": "B of cublasGemmEx is out of bounds",
    "gemm in_place": "overlaps",
    "gemm stream_last": "set the stream first",
}

RACES = [
    "block no_first_barrier",
    "block no_second_barrier",
    "block late_wait",
    "block_order assumed",
    "turns no_wait",
    "turns passed_early",
    "streams side_does_not_wait",
    "streams main_does_not_wait",
    "streams default_stream",
]

NCCL_FLAWS = {
    "count": "is at a message of 1 ncclInt64",
    "type": "is at a message of 2 ncclFloat",
    "order": "an all-reduce of 1 ncclFloat",
    "ungrouped": "outside a group",
    "self_apart": "send to self",
    "in_place": "overlaps",
    "two_streams": "two streams",
}


def selftest(case, status=0, ranks=1, **env):
    done = run(PROGRAM, case, "emu", ranks, status, {f"EMU_{k}": str(v) for k, v in env.items()})
    return done.stdout + done.stderr


def attempt(case, seed=0):
    env = ENV | {"EMU_SEED": str(seed)}
    return subprocess.run(command(PROGRAM, case, "emu"), env=env, capture_output=True, text=True)


@pytest.mark.parametrize("case", RIGHT.split())
def test_right_programs_pass_under_any_seed(case):
    for seed in range(4):
        assert selftest(case, SEED=seed) == ""


@pytest.mark.parametrize("case", FLAWS)
def test_flaw_is_reported(case):
    report = FLAWS[case]
    assert (report or "wrong result") in selftest(case, FAULT if report else WRONG)


@pytest.mark.parametrize("case", RACES)
def test_race_shows_within_a_few_seeds(case):
    assert any("wrong result" in attempt(case, seed).stderr for seed in range(6))


def test_misaligned_vector_is_reported():
    done = attempt("memory misaligned")  # UBSan, where it is built in, speaks for the emulator
    assert done.returncode != 0 and "misaligned" in done.stderr


@pytest.mark.parametrize("arch", [86, 90])
def test_tensor_cores_truncate(arch):
    selftest("truncation", ARCH=arch)


def test_gemm_bits_depend_on_the_shape_alone():
    selftest("gemm_bits")


def test_memory_and_devices_can_run_out():
    selftest("capacity", MEMORY=1000, GPUS=0)


def test_bank_conflicts_are_counted():
    # Two products, each of two copies and two loads, each of four passes.
    assert "0 bank conflicts in 32 passes" in selftest("tensor_core", BANKS=2)
    assert "32 bank conflicts in 32 passes" in selftest("tensor_core unpadded", BANKS=1)
    assert "16 bank conflicts in 32 passes" in selftest("tensor_core copy_by_rows", BANKS=1)
    assert "2-way bank conflict" in selftest("tensor_core unpadded", FAULT, BANKS=2)


def test_injection_hits_only_the_named_call():
    assert "cublasGemmEx" in selftest("gemm", WRONG, FAIL="cublasGemmEx:0:4")
    assert "cudaGetLastError" in selftest("warp", WRONG, FAIL="launch:0:1")
    selftest("gemm", FAIL="cublasGemmEx:0:5")
    selftest("gemm", FAIL="cublasGemmEx:1:1")


@pytest.mark.parametrize("ranks", [1, 3])
def test_transfers_arrive_even_while_a_host_is_in_mpi(ranks):
    selftest("nccl", ranks=ranks)


@pytest.mark.parametrize("flaw", NCCL_FLAWS)
def test_misuse_of_nccl_is_reported(flaw):
    ranks = 2 if flaw in ("count", "type", "order") else 1
    assert NCCL_FLAWS[flaw] in selftest(f"nccl {flaw}", FAULT, ranks)


def test_no_buffer_hides_a_deadlock():
    assert "deadlock" in selftest("nccl send_first", FAULT, 2, PATIENCE=1)


def test_two_ranks_of_one_host_cannot_share_a_device():
    assert "ncclCommInitRank" in selftest("nccl one_host", WRONG, 2)
