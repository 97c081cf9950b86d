"""A run fits itself into what ulimit and control groups leave it."""

import shutil
import subprocess

import pytest
from folders import train_under
from harness import error_line

# Keeping every activation takes 0.9 GiB, and recomputing about a tenth of that.
WIDE = "--layers 48 --dim 8 --heads 1 --ffn 4096 --seq-len 512 --steps 1 --threads 1"
MIB = 2**20


@pytest.mark.parametrize("option", ["-v", "-d"])
def test_a_run_recomputes_to_stay_within_ulimit(text, option):
    limited = ["sh", "-c", f'ulimit {option} 750000 && exec "$@"', "sh"]
    done = train_under(limited, f"{WIDE} --data {text}")
    if "AddressSanitizer" in done.stderr:
        pytest.skip("the sanitizer itself needs more address space")
    assert done.returncode == 0 and "it recomputes" in done.stdout, done.stdout + done.stderr


def in_group(folder, version, limits, used):
    """A prefix for a command, which then sees itself in the group /job/task, and these files."""
    line, root, limit_file, field = {
        1: ("5:cpu:/other\n4:hugetlb,memory:", "memory", "memory.limit_in_bytes", "total_rss"),
        2: ("0::", "", "memory.max", "anon"),
    }[version]
    (folder / "cgroup").write_text(f"{line}/job/task\n")
    for group in ("job", "job/task"):
        path = folder / "groups" / root / group
        path.mkdir(parents=True)
        (path / limit_file).write_text(f"{limits.get(group, 'max' if version == 2 else 2**63)}\n")
        (path / "memory.stat").write_text(f"file {900 * MIB}\ncache {900 * MIB}\n{field} {used}\n")
    mounts = f"mount --bind {folder}/groups /sys/fs/cgroup"
    mounts += f" && mount --bind {folder}/cgroup /proc/$$/cgroup"
    prefix = ["unshare", "-rm", "sh", "-c", f'{mounts} && exec "$@"', "sh"]
    probe = {"capture_output": True, "timeout": 60}
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], **probe).returncode:
        pytest.skip("this machine allows no private mounts")
    return prefix


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(
    "limits, used, outcome",
    [
        ({}, 0, "keeps all"),
        ({"job/task": 30 * MIB}, 0, "recomputes"),
        ({"job": 30 * MIB, "job/task": 1000 * MIB}, 0, "recomputes"),
        ({"job": 1000 * MIB}, 970 * MIB, "recomputes"),
        ({"job": MIB}, 0, "is refused"),
    ],
    ids=["none", "own", "above", "used", "too small"],
)
def test_the_limits_of_control_groups(tmp_path, text, version, limits, used, outcome):
    prefix = in_group(tmp_path, version, limits, used)
    done = train_under(prefix, f"{WIDE} --layers 16 --ffn 1024 --data {text}")  # 80 MiB, or 15
    if outcome == "is refused":
        assert done.returncode == 2 and "does not fit in memory" in error_line(done.stderr)
    else:
        assert done.returncode == 0, done.stderr
        assert ("it recomputes" in done.stdout) == (outcome == "recomputes")
