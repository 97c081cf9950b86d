"""The benchmark's machinery. No test here depends on how fast anything is."""

import sys

import pytest
from bench_tools import Unavailable, compare, in_turns, worker
from harness import BACKENDS, command

COUNTER = """
import sys
for n, _ in enumerate(sys.stdin):
    print("a library's chatter")
    print('{"n": %d}' % n, flush=True)
"""


def python(source):
    return [sys.executable, "-c", source]


def test_a_worker_stays_alive_and_its_warm_up_is_dropped():
    with worker(python(COUNTER)) as side:
        assert in_turns(3, {"ours": side}) == {"ours": {"n": [1, 2, 3]}}


def test_sides_take_turns():
    clock = iter(range(6))
    found = in_turns(3, dict.fromkeys("ab", lambda: {"at": next(clock)}))
    assert found == {"a": {"at": [0, 2, 4]}, "b": {"at": [1, 3, 5]}}


def test_what_pytorch_cannot_run_is_not_measured(capsys):
    with worker(python("raise SystemExit('no such kernel')"), Unavailable) as theirs:
        found = in_turns(2, {"theirs": theirs, "ours": lambda: {"n": 1}})
    assert found == {"ours": {"n": [1, 1]}}
    assert capsys.readouterr().out.count("theirs: not measured (no such kernel)") == 1


def test_a_failure_of_ours_ends_the_benchmark():
    with (
        worker(command("scripts/benchmarks/bench_kernels", "attention 64")) as ours,
        pytest.raises(RuntimeError, match="error: scripts/bench runs this program"),
    ):
        in_turns(1, {"ours": ours})


def test_a_row_has_the_median_and_the_quartiles_of_the_rounds_ratios(capsys):
    compare("case", [2, 9, 4, 30, 5], [2, 3, 2, 6, 1], str)
    cells = [cell.strip() for cell in capsys.readouterr().out.split("|")[1:-1]]
    assert cells == ["case", "5", "2", "3.00x", "2.00 to 5.00"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shards", [1, 8])
def test_the_kernels_answer_each_request(backend, shards):
    with worker(
        command("scripts/benchmarks/bench_kernels", f"attention 128 2 1 64 {shards}", backend)
    ) as ours:
        found = in_turns(2, {"ours": ours})["ours"]
    assert {key: len(values) for key, values in found.items()} == {"forward": 2, "both": 2}
