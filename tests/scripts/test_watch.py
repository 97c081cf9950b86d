"""scripts/watch, as TensorBoard's own reader sees it."""

import json
import math
import subprocess
import sys
import time

import pytest
from harness import ROOT, SMALL, error_line, read_log, script, train
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

WATCH = [sys.executable, ROOT / "scripts/watch"]


def lines(steps, loss):
    records = ({"step": s, "loss": loss, "tokens": 8 * s, "time": 1000 + s} for s in steps)
    return "".join(json.dumps(record) + "\n" for record in records)


def reader(run, purge=False):
    """Unless it purges, it hides no step that was written twice."""
    return EventAccumulator(str(run / "tensorboard"), {"scalars": 0}, purge_orphaned_data=purge)


def points(events, tag="loss"):
    found = events.Reload().Scalars(tag) if tag in events.Reload().Tags()["scalars"] else []
    return [(event.step, event.value) for event in found]


def test_once_gives_each_step_once_across_a_resume(text, tmp_path):
    flags = f"--data {text} {SMALL} --seq-len 32 --out {tmp_path} --resume"
    for steps in (3, 5):
        train(f"{flags} --steps {steps}")
        with (tmp_path / "log.jsonl").open("a") as log:  # a step past the checkpoint
            log.write('{"step": 4, "loss": 9, "tokens_per_s": 1}\n' * (steps == 3))
        script([*WATCH, tmp_path, "--once"], 0)
    assert points(reader(tmp_path)) == [
        (record["step"], pytest.approx(record["loss"])) for record in read_log(tmp_path)
    ]
    assert len(read_log(tmp_path)) == 5


def test_values_of_a_validation(tmp_path):
    first = {"step": 0, "val_loss": 2.5, "val_loss_by_position": [3, None, 1], "time": 7}
    (tmp_path / "log.jsonl").write_text(json.dumps(first) + "\n" + lines([1], None) + '{"step')
    script([*WATCH, tmp_path, "--once"], 0)
    events = reader(tmp_path).Reload()
    bins = {t[-2:]: points(events, t) for t in events.Tags()["scalars"] if "position" in t}
    assert bins == {"00": [(0, 3)], "02": [(0, 1)]} and points(events, "tokens") == [(1, 8)]
    assert events.Scalars("val_loss")[0].wall_time == 7 and math.isnan(points(events)[0][1])


def test_following_a_log_that_is_cut_back(tmp_path):
    log = tmp_path / "log.jsonl"

    def wait_for(expected, events):
        deadline = time.time() + 30
        while points(events) != expected and time.time() < deadline:
            time.sleep(0.1)
        assert points(events) == expected

    with subprocess.Popen([*WATCH, tmp_path], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "Waiting" in process.stdout.readline()
            log.write_text(lines([1, 2], 5) + lines([3], 5)[:9])
            assert "--logdir" in process.stdout.readline()
            live = reader(tmp_path, purge=True)
            wait_for([(1, 5), (2, 5)], live)
            log.write_text(lines([1, 2, 3], 5))
            wait_for([(1, 5), (2, 5), (3, 5)], live)
            log.write_text(lines([1], 5) + lines([2, 3, 4], 4))  # and has grown past its old end
            wait_for(resumed := [(1, 5), (2, 4), (3, 4), (4, 4)], live)
            assert "another watch" in error_line(script([*WATCH, tmp_path, "--once"], 2))
        finally:
            process.terminate()
    assert process.returncode == 0 and points(reader(tmp_path)) == resumed


def test_a_bad_log_leaves_the_events(tmp_path):
    assert "log.jsonl" in error_line(script([*WATCH, tmp_path, "--once"], 2))
    (tmp_path / "log.jsonl").write_text(lines([1], 5))
    script([*WATCH, tmp_path, "--once"], 0)
    (tmp_path / "log.jsonl").write_text(lines([1], 5) + "junk\n")
    assert "line 2" in error_line(script([*WATCH, tmp_path, "--once"], 2))
    assert points(reader(tmp_path)) == [(1, 5)]


def test_a_name_that_is_not_utf8(tmp_path, text):
    folder = tmp_path / b"caf\xe9".decode(errors="surrogateescape")
    train(f"{SMALL} --data {text} --seq-len 8 --steps 2 --out {folder}")
    script([*WATCH, folder, "--once"], 0)
    (events,) = (folder / "tensorboard").iterdir()
    assert events.read_bytes().count(b"grad_norm") == 2


def test_each_validation_set_has_its_tags(tmp_path):
    sets = [{"data": f"d/{n}", "loss": n, "loss_by_position": [n + 0.5]} for n in (1, 2)]
    entry = {"step": 3, "val_loss": 1.5, "val_sets": sets}
    (tmp_path / "log.jsonl").write_text(json.dumps(entry) + "\n")
    script([*WATCH, tmp_path, "--once"], 0)
    assert points(reader(tmp_path), "d/1/val_loss") == [(3, 1)]
    assert points(reader(tmp_path), "d/2/val_loss_by_position/00") == [(3, 2.5)]
