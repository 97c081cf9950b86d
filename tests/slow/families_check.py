"""Requires transformers to get our validation loss on a checkpoint of each family whose layers
differ from Llama's, and PEFT on an adapter for it. Then it compares a real Granite 4's loss, before
and after three steps on two ranks, which needs 12 GB of memory. transformers-check runs it.

usage: python families_check.py [FOLDER]    a copy of the real model, in place of the hub's
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import huggingface_hub
import numpy as np
import peft
import torch
import transformers

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests/helpers"))
from families import FAMILIES, REFERENCE, read_bf16, write_family  # noqa: E402
from models import encode  # noqa: E402

REAL = "ibm-granite/granite-4.0-350m"
TRAIN, EXPORT = ROOT / "build/cpu/train", [sys.executable, ROOT / "scripts/export"]
TWO_RANKS = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "-np", 2]
TOLERANCE, REAL_TOLERANCE = 2e-5, 1e-3
TOKENS = list((REFERENCE / "text.txt").read_bytes()[-97:])


def run(*argv):
    subprocess.run(list(map(str, argv)), check=True, stdout=subprocess.DEVNULL, timeout=1200)


def our_loss(out, tokens, *flags, launcher=()):
    np.save("val.npy", np.array(tokens, np.uint32))
    common = ["--seq-len", len(tokens) - 1, "--val-data", "val.npy", "--doc-token", "none"]
    run(*launcher, TRAIN, *common, "--threads", 1, "--out", out, *flags)
    return json.loads(Path(out, "log.jsonl").read_text().splitlines()[-1])["val_loss"]


def load(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model


def loss_of(model, tokens=TOKENS):
    tokens = torch.tensor(tokens)
    logits = model.eval()(tokens[None, :-1], use_cache=False).logits[0].double()
    return torch.nn.functional.cross_entropy(logits, tokens[1:]).item()


def write_source(name):
    """Version 4 ignores a Granite 4's head_dim, so its heads are cut down to dim / heads."""
    if not name.startswith("granite4"):
        return write_family(Path(name), name)
    folder = write_family(Path(name), name, head_dim=...)
    cuts = {"q_proj": np.s_[:32], "k_proj": np.s_[:16], "v_proj": np.s_[:16]}
    cuts["o_proj"] = np.s_[:, :32]
    tensors = {k: x[cuts.get(k.split(".")[-2], ...)] for k, x in read_bf16(folder).items()}
    (folder / "model.safetensors").write_bytes(encode(tensors))
    return folder


def gaps_of(name):
    tuning = ["--data", REFERENCE / "text.txt", "--steps", 6, "--lr", 1e-2]
    source, gaps = write_source(name), {}
    for kind, flags in {"checkpoint": [], "with YaRN": ["--rope-scaling", "yarn:4"]}.items():
        ours = our_loss(f"{name} {kind}", TOKENS, "--init", source, *tuning, *flags)
        gaps[kind] = abs(ours - loss_of(load(f"{name} {kind}/latest")))

    # A checkpoint is the base, since version 4 reads some of the sources' configs otherwise.
    base, out = Path(f"{name} checkpoint/latest").resolve(), f"{name} adapter"
    ours = our_loss(out, TOKENS, "--init", base, *tuning, "--lora", 8)
    assert abs(ours - loss_of(load(base))) > 100 * TOLERANCE  # or an ignored adapter would pass
    adapted = peft.PeftModel.from_pretrained(load(base), f"{out}/latest")
    assert name.startswith("granite4") == any(
        "input_linear.lora" in k for k in adapted.state_dict()
    )
    gaps["PEFT"] = abs(ours - loss_of(adapted))
    run(*EXPORT, out, "--out", f"{name}_export", "--dtype", "fp32")
    gaps["export"] = abs(ours - loss_of(load(f"{name}_export")))
    return gaps


def real_gaps(folder):
    text = (ROOT / "docs/tour.md").read_text()
    tokens = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    held_out = tokens[:257]
    np.save("train.npy", np.array(tokens[257:], np.uint32))
    tuning = ["--data", "train.npy", "--steps", 3, "--lr", 2e-5, "--fsdp", "all"]
    cases = {"before": (["--steps", 0], folder), "after": (tuning, "after/latest")}
    losses, gaps = {}, {}
    for name, (flags, model) in cases.items():
        losses[name] = our_loss(name, held_out, "--init", folder, *flags, launcher=TWO_RANKS)
        theirs = loss_of(load(model), held_out)
        print(f"{REAL} {name} three steps: our loss is {losses[name]:.6f}, theirs {theirs:.6f}")
        gaps[name] = abs(losses[name] - theirs)
    assert abs(losses["after"] - losses["before"]) > 10 * REAL_TOLERANCE
    return gaps


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    real = Path(sys.argv[1] if sys.argv[1:] else huggingface_hub.snapshot_download(REAL)).resolve()
    print(f"transformers {transformers.__version__}, peft {peft.__version__}")
    wrong = []
    with tempfile.TemporaryDirectory() as work, torch.no_grad():
        os.chdir(work)
        for name in FAMILIES:
            gaps = gaps_of(name)
            print(f"{name}:", ", ".join(f"{k} {gap:.1e}" for k, gap in gaps.items()), flush=True)
            wrong += [(name, kind) for kind, gap in gaps.items() if not gap < TOLERANCE]
        wrong += [(REAL, kind) for kind, gap in real_gaps(real).items() if not gap < REAL_TOLERANCE]
    assert not wrong, wrong
