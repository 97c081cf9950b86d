"""Requires transformers, of whichever version this Python has, to get our loss on our checkpoints:
one for each case of tests/fixtures/reference. transformers-check runs it."""

import json
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

if version("transformers").startswith("4."):
    sys.modules["kernels"] = None  # version 5 installs and needs one that version 4 cannot use
import transformers  # noqa: E402

ROOT = Path(__file__).resolve().parents[2]
REFERENCE = ROOT / "tests/fixtures/reference"
TEXT = "the ring passes keys and values to each rank in turn " * 2
LENGTH = 96


def gap(case, scratch):
    source, out, val = scratch / "source", scratch / "run", scratch / "val.txt"
    source.mkdir()
    config = json.loads((REFERENCE / case["model"] / "config.json").read_text()) | case["edits"]
    (source / "config.json").write_text(json.dumps(config))
    (source / "model.safetensors").symlink_to(REFERENCE / case["model"] / "model.safetensors")
    val.write_text(TEXT[: LENGTH + 1])
    inputs = ["--init", source, "--data", REFERENCE / "text.txt", "--val-data", val, "--out", out]
    argv = [ROOT / "build/cpu/train", *inputs, *case["flags"].split()]
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
    ours = json.loads((out / "log.jsonl").read_text().splitlines()[-1])["val_loss"]

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        out / "latest", output_loading_info=True
    )
    assert model.config.model_type == config["model_type"] and not any(report.values()), report
    tokens = torch.tensor(list(val.read_bytes()))
    logits = model(tokens[None, :-1]).logits[0].double()
    return abs(ours - torch.nn.functional.cross_entropy(logits, tokens[1:]).item())


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    gaps = {}
    for name, case in json.loads((REFERENCE / "expected.json").read_text()).items():
        if '"truncate"' in json.dumps(case) and transformers.__version__.startswith("4.52"):
            continue  # it ignores that field, in the source too
        with tempfile.TemporaryDirectory() as folder:
            gaps[name] = gap(case, Path(folder))
    worst = max(gaps.values())
    print(f"transformers {transformers.__version__}: {len(gaps)} checkpoints, within {worst:.1e}")
    assert worst < 2e-5, gaps
