"""--trace: the order of events, never their speed."""

import json
from itertools import pairwise

import pytest
from harness import BACKENDS, SMALL, read_log, refused, train


@pytest.mark.parametrize("backend", BACKENDS)
def test_trace_of_a_ring(text, tmp_path, backend):
    flags = f"--data {text} {SMALL} --seq-len 96 --steps 2"
    train(f"{flags} --out {tmp_path}/on --trace {tmp_path}/t.json", backend, 3)
    train(f"{flags} --out {tmp_path}/off", backend, 3)
    on, off = ([r["loss"] for r in read_log(tmp_path / name)] for name in ("on", "off"))
    assert on == off

    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    ranks = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    threads = [e for e in events if e["name"] == "thread_name"]
    lanes = {(ranks[e["pid"]], e["args"]["name"]): e["tid"] for e in threads}
    assert set(lanes) == {(f"rank {r}", lane) for r in range(3) for lane in ("compute", "transfer")}

    for (_, lane), tid in lanes.items():
        spans = [e for e in events if e["ph"] == "X" and e["tid"] == tid]
        assert all(e["dur"] >= 0 for e in spans)
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(spans))
        names = [e["name"] for e in spans]
        if lane == "transfer":  # in each of two layers: K/V twice; K/V, both, and dK/dV twice
            layer = ["exchange"] * 4 + ["all-reduce"]  # which runs beside the layer before
            rest = ["all-reduce"] * 2  # the embedding and the vectors
            assert names == ["exchange"] * 4 + layer * 2 + rest
        else:
            assert (names[0], names[-1], names.count("embed")) == ("embed", "optimizer", 1)
            assert {"attention", "attention backward", "wait"} <= set(names)


def test_a_trace_that_cannot_be_written_costs_no_checkpoint(text, tmp_path):
    flags = f"--data {text} {SMALL} --seq-len 16 --steps 2 --out {tmp_path}"
    assert "--trace" in refused(f"{flags} --trace /dev/full", ranks=2, status=1)
    assert len(read_log(tmp_path)) == 2 and (tmp_path / "step-2").is_dir()
