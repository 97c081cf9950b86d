"""Compares losses with transformers, into the trainer and out again. transformers-check runs it."""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

ROOT = Path(__file__).resolve().parents[2]
ENV = os.environ | {
    "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}
LINEAR = {"rope_type": "linear", "factor": 4.0}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# name: dtype, tied, largest shard, RoPE scaling, further flags
RANDOM_MODELS = {
    "F32, tied": (torch.float32, True, "1GB", {}, ""),
    "BF16, untied, sharded, llama3": (torch.bfloat16, False, "50KB", LLAMA3, ""),
    "F16, tied, sharded, linear": (torch.float16, True, "50KB", LINEAR, ""),
    "F32, untied, llama3, new theta": (torch.float32, False, "1GB", LLAMA3, "--rope-theta 9000"),
}


def shell(script):
    subprocess.run(["sh", "-ec", script], env=ENV, check=True)


def use_exact_angles(model, length):
    """transformers works out RoPE's angles in fp32, and the trainer in fp64. Unscaled only."""
    config = model.config
    pairs = torch.arange(0, config.head_dim, 2, dtype=torch.float64) / config.head_dim
    frequencies = config.rope_parameters["rope_theta"] ** -pairs
    angles = (torch.arange(length)[None, :, None] * frequencies).repeat(1, 1, 2)
    rotation = angles.cos().to(model.dtype), angles.sin().to(model.dtype)
    model.model.rotary_emb.register_forward_hook(lambda *_: rotation)


def read_tokens(path):
    if path.endswith(".npy"):
        return np.load(path)
    [shard] = Path(path).iterdir()
    return np.fromfile(shard, np.uint16, offset=1024)


@torch.no_grad()
def reference_loss(folder, tokens, seq_len, windows, doc_token, **changes):
    """Each document goes through the model on its own, so no mask has to be trusted."""
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **changes
    )
    assert not any(report.values()), report
    tokens = torch.from_numpy(tokens[: windows * seq_len + 1].astype(np.int64))
    starts = [i for i in range(len(tokens)) if i % seq_len == 0 or int(tokens[i]) == doc_token]
    total = 0.0
    for start, end in zip(starts, starts[1:], strict=False):
        logits = model(tokens[None, start:end]).logits[0].double()
        targets = tokens[start + 1 : end + 1]
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
    return total / (windows * seq_len)


def compare(name, out, tolerance, **changes):
    run = json.loads(Path(out, "run.json").read_text())
    log = [json.loads(line) for line in Path(out, "log.jsonl").read_text().splitlines()]
    for what, ours, folder, data, windows, edits in [
        ("first", log[0]["loss"], run["init"], run["data"], 1, changes),
        (
            "validation",
            log[-1]["val_loss"],
            f"{out}/latest",
            run["val_data"],
            run["val_windows"],
            {},
        ),
    ]:
        tokens = read_tokens(data[0])
        theirs = reference_loss(folder, tokens, run["seq_len"], windows, run["doc_token"], **edits)
        gap = abs(ours - theirs)
        print(
            f"{name}: {what} loss {ours:.6f}, transformers {theirs:.6f}, gap {gap:.1e}", flush=True
        )
        assert gap < tolerance


def check_random_models():
    rng = np.random.default_rng(0)
    for file in ("train.npy", "val.npy"):
        np.save(file, rng.integers(0, 301, 1000, np.uint16))
    for n, (name, (dtype, tied, shard, scaling, flags)) in enumerate(RANDOM_MODELS.items()):
        torch.manual_seed(n)
        rope = {"rope_type": "default", "rope_theta": 500.0} | scaling
        config = LlamaConfig(
            vocab_size=301,
            hidden_size=48,
            intermediate_size=80,
            num_hidden_layers=2,
            num_attention_heads=6,
            num_key_value_heads=2,
            head_dim=16,
            initializer_range=0.2,  # sharp attention, so that RoPE shows in the loss
            rms_norm_eps=1e-3,
            tie_word_embeddings=tied,
            rope_parameters=rope,
        )
        LlamaForCausalLM(config).to(dtype).save_pretrained(f"model-{n}", max_shard_size=shard)
        assert Path(f"model-{n}/model.safetensors.index.json").exists() == ("sharded" in name)
        shell(
            f"mpirun -np 3 ./train --init model-{n} --data train.npy --val-data val.npy --steps 3 "
            f"--val-windows 2 --seq-len 200 --lr 1e-2 --no-shuffle --out out-{n} {flags} >/dev/null"
        )
        changes = {"rope_parameters": rope | {"rope_theta": 9000.0}} if flags else {}
        compare(name, f"out-{n}", 2e-5, **changes)


def check_walk_through():
    page = (ROOT / "docs/fine-tuning.md").read_text()
    for code in re.findall(r"```sh\n(.*?)```", page, re.DOTALL):
        shell(code)
    code = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    subprocess.run([sys.executable, "-c", code], check=True)
    shell(f"python {ROOT}/scripts/export runs/tuned --out runs/upload")
    compare("SmolLM2-135M", "runs/tuned", 1e-3)
    upload = AutoModelForCausalLM.from_pretrained("runs/upload").state_dict()
    source = AutoModelForCausalLM.from_pretrained("runs/tuned/latest").state_dict()
    assert {weight.dtype for weight in upload.values()} == {torch.bfloat16}
    assert all(torch.equal(upload[name], weight.bfloat16()) for name, weight in source.items())


if __name__ == "__main__":
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, target in {"train": "build/cpu/train", "data": "data", "docs": "docs"}.items():
            Path(name).symlink_to(ROOT / target)
        check_random_models()
        check_walk_through()
