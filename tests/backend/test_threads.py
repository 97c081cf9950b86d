"""The CPU's threads under OpenMP's settings. The library itself reports how long they spin."""

import re
import subprocess

import pytest
from folders import assert_same_run, logged_steps
from harness import ENV, command, train

SETTINGS = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")


def spinning(ranks=1, **settings):
    """Each rank's setting: turns of a loop in GCC's library, and milliseconds in Clang's."""
    env = {name: value for name, value in ENV.items() if name not in SETTINGS}
    env |= {"OMP_DISPLAY_ENV": "verbose", **settings}
    argv = command("train", "--plan 1", ranks=ranks)
    report = subprocess.run(argv, env=env, capture_output=True, text=True, check=True).stderr
    return [int(n) for n in re.findall(r"(?:GOMP_SPINCOUNT|KMP_BLOCKTIME) ?= ?'(\d+)", report)]


@pytest.mark.parametrize("ranks", [1, 2])
def test_threads_spin_briefly(ranks):
    assert spinning(ranks) in ([300] * ranks, [0] * ranks)


def test_the_user_s_own_setting_holds():
    assert spinning(GOMP_SPINCOUNT="77", KMP_BLOCKTIME="77") == [77]
    assert spinning(OMP_WAIT_POLICY="passive") == [0]
    assert spinning(OMP_WAIT_POLICY="active")[0] > 1_000_000


def test_a_small_stack_is_enough(tmp_path, text):
    flags = f"--data {text} --seq-len 512 --steps 2 --threads 3"
    for size in ("64K", "8M"):
        train(f"{flags} --out {tmp_path}/{size}", env={"OMP_STACKSIZE": size})
    assert logged_steps(tmp_path / "64K") == 2
    assert_same_run(tmp_path / "64K", tmp_path / "8M")
