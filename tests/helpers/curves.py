"""Runs the cases of a folder of reference curves, such as tests/fixtures/reference."""

import json

import pytest
from harness import REFERENCE, read_log, train

# Loss, absolute, and gradient norm, relative. PyTorch itself is off by 6e-7 and 1e-6 in fp32 and
# by 1e-3 and 4e-3 in bf16. Losing the dK of half the sequence gives 7e-3 and 1e-1.
FP32, BF16 = (2e-5, 1e-4), (1e-2, 3e-2)
GOLDEN_BF16 = (3e-2, 0.12)  # PyTorch's own bf16 is off by 1.1e-2 and 6% on the sharper models


def cases(folder=REFERENCE):
    return json.loads((folder / "expected.json").read_text())


def edited(model, edits, copy):
    """The model's weights with another config. An edit of ... removes its field."""
    copy.mkdir(parents=True)
    config = json.loads((model / "config.json").read_text()) | edits
    (copy / "config.json").write_text(json.dumps({k: v for k, v in config.items() if v != ...}))
    (copy / "model.safetensors").symlink_to(model / "model.safetensors")
    return copy


def follows_the_curve(scratch, name, ranks, flags, backend, folder=REFERENCE, tolerances=None):
    """Trains into scratch/run."""
    want, out = cases(folder)[name], scratch / "run"
    model = edited(folder / want.get("model", "model"), want.get("edits", {}), scratch / "model")
    inputs = f"--init '{model}' --data {folder / want['data']}"
    train(f"{inputs} --out '{out}' {want['flags']} {flags}", backend, ranks)
    logged_the_curve(out, want, tolerances or (FP32 if backend == "cpu" else BF16))


def logged_the_curve(out, want, tolerances):
    got = {key: [step[key] for step in read_log(out)] for key in ("loss", "grad_norm", "lr")}
    loss_error, norm_error = tolerances
    assert got["loss"] == pytest.approx(want["loss"], abs=loss_error, rel=0)
    assert got["grad_norm"] == pytest.approx(want["grad_norm"], abs=0, rel=norm_error)
    assert got["lr"] == pytest.approx(want["lr"], abs=0, rel=1e-12)
