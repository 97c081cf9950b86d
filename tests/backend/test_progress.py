"""The line that shows how far a long step or validation is."""

import os
import pty
import re
import subprocess

import pytest
from harness import ENV, MPIRUN, command, write_text

# The line appears after a second, and these take a few.
SLOW = {
    "cpu": "--layers 12 --dim 64 --heads 4 --ffn 64 --seq-len 12k --threads 1",
    "emu": "--layers 24 --dim 32 --heads 1 --ffn 32 --seq-len 1k",
}


def on_a_terminal(argv):
    ours, theirs = pty.openpty()
    with subprocess.Popen(argv, env=ENV, stdin=subprocess.DEVNULL, stdout=theirs) as process:
        os.close(theirs)
        output = b""
        try:
            while True:
                output += os.read(ours, 1 << 16)
        except OSError:  # the last writer has gone
            os.close(ours)
    assert process.returncode == 0
    return output.decode()


def percentages(output, task):
    return [int(n) for n in re.findall(rf"\x1b\[K{task}: (\d+)%\r", output)]


@pytest.mark.parametrize("backend, ranks", [("cpu", 2), ("emu", 1)])
def test_a_terminal_sees_a_step_advance(text, backend, ranks):
    flags = f"{SLOW[backend]} --data {text} --steps 1"
    output = on_a_terminal(command("train", flags, backend, ranks))
    seen = percentages(output, "step")
    assert seen == sorted(seen) and len(set(seen)) > 1 and 50 < seen[-1] < 100, output
    assert re.search(r"[\r\n]step 1/1 \| loss", output)


def test_a_validation_counts_all_its_sets(text, tmp_path):
    sets = f"--val-data {text} --val-data {write_text(tmp_path / 'b')}"
    seen = percentages(
        on_a_terminal(command("train", f"{SLOW['cpu']} --steps 0 {sets}")), "validation"
    )
    assert seen == sorted(seen) and len(set(seen)) > 1 and 50 < seen[-1] < 100


@pytest.mark.parametrize("wrapper", [[], ["sh", "-c", '"$@"; true', "sh"]])
def test_a_log_file_of_mpirun_stays_plain(text, tmp_path, wrapper):
    """The ranks themselves do have a terminal there."""
    program = command("train", f"{SLOW['cpu']} --steps 0 --val-data {text} --val-data {text}")
    with (tmp_path / "log").open("w") as log:
        subprocess.run([*MPIRUN, "-np", "1", *wrapper, *program], env=ENV, stdout=log, timeout=200)
    output = (tmp_path / "log").read_bytes()
    assert b"val loss" in output and b"\x1b" not in output and b"\r" not in output
