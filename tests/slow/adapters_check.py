"""Requires PEFT and transformers to get our validation loss on our adapters and exports, and us to
get PEFT's on adapters that it saved. Then it measures the memory of a large export, which needs
3 GB of disk. transformers-check runs it."""

import json
import math
import os
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from safetensors import safe_open

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "tests/helpers"))
from bytewise import write_bytewise  # noqa: E402
from chats import QWEN_TOKENS  # noqa: E402
from models import CONFIG, make_tensors, write_model  # noqa: E402

REFERENCE = ROOT / "tests/fixtures/reference"
TRAIN, EXPORT = ROOT / "build/cpu/train", [sys.executable, ROOT / "scripts/export"]
TOLERANCE, LENGTH = 2e-5, 96
TOKENS = list(b"the ring passes keys and values to each rank in turn " * 2)[: LENGTH + 1]
TEXT = ["--data", REFERENCE / "text.txt", "--val-data", "val.txt"]
MODELS = ["llama", "qwen2", "qwen3"]  # the last has an untied head
NORMS = ["input_layernorm", "post_attention_layernorm", "norm"]
SAVED_BY_PEFT = {
    "PEFT's defaults": {},
    "all-linear, rslora": {"target_modules": "all-linear", "use_rslora": True, "r": 5},
    "a regex, dropout": {"target_modules": r".*\.(o|down)_proj", "lora_dropout": 0.1},
    "norms": {"modules_to_save": NORMS},
    "only the last norm": {"modules_to_save": ["model.norm"]},
    "embedding and head": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "the same, kept tied": {"modules_to_save": ["embed_tokens", "lm_head"]}
    | {"ensure_weight_tying": True},
    "only the embedding": {"modules_to_save": ["embed_tokens"]},
    "only the head": {"modules_to_save": ["lm_head"]},
}
gaps = {}


def run(*argv):
    argv = list(map(str, argv))
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, timeout=600).stdout


def our_loss(out, *flags):
    run(TRAIN, "--seq-len", LENGTH, "--doc-token", "none", "--threads", 1, "--out", out, *flags)
    return json.loads(Path(out, "log.jsonl").read_text().splitlines()[-1])["val_loss"]


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def loss_of(model, tokens=TOKENS):
    tokens = torch.tensor(tokens)
    logits = model.eval()(tokens[None, :-1]).logits[0].double()
    return torch.nn.functional.cross_entropy(logits, tokens[1:]).item()


def compare(kind, name, ours, model, tokens=TOKENS):
    gaps.setdefault(kind, {})[name] = abs(ours - loss_of(model, tokens))


def compare_export(name, ours, source, *flags, tokens=TOKENS):
    run(*EXPORT, source, "--out", f"{name} export", "--dtype", "fp32", *flags)
    compare("transformers on our exports", name, ours, load(f"{name} export"), tokens)


def our_adapters(model):
    base = REFERENCE / model
    tuning = ["--init", base, *TEXT, "--steps", 6, "--lr", 1e-2]
    for embeddings in ("no", "yes"):
        name = f"{model}, embeddings {embeddings}"
        ours = our_loss(name, *tuning, "--lora", 8, "--lora-embeddings", embeddings)
        assert abs(ours - loss_of(load(base))) > 0.01  # or an adapter that is ignored would pass
        run(*EXPORT, name, "--adapter", "--out", f"{name} alone")
        for folder in (f"{name}/latest", f"{name} alone"):
            by_peft = peft.PeftModel.from_pretrained(load(base), folder)
            compare("PEFT on our adapters", folder, ours, by_peft)
            compare("transformers on our adapters", folder, ours, load(folder))
        compare_export(name, ours, name, "--file-size", 1e-4)
    for kind, flags in {"adapter": ["--lora", 8], "whole": []}.items():
        name = f"{model}, {kind} with yarn"
        compare_export(name, our_loss(name, *tuning, *flags, "--rope-scaling", "yarn:4"), name)


def grown_vocabulary(tied):
    name, config = f"grown, tied {tied}", CONFIG | {"vocab_size": 257, "tie_word_embeddings": tied}
    base = write_model(Path(f"{name} base"), config, make_tensors(config))
    write_bytewise(base, QWEN_TOKENS[:1], False, eos_token=QWEN_TOKENS[0])
    write_bytewise("wider", QWEN_TOKENS, False, eos_token=QWEN_TOKENS[0])
    Path("a.jsonl").write_text('{"text": "<|im_start|>the ring<|im_end|> passes keys"}\n' * 40)
    prepare = [sys.executable, ROOT / "data/prepare.py", "a.jsonl", "--val-fraction", 0]
    run(*prepare, "--tokenizer", "wider", "--out", f"{name} shards")
    tokens = [257, *TOKENS[:40], 258, *TOKENS[42:]]
    np.save("val.npy", np.array(tokens, np.uint16))
    data = ["--data", f"{name} shards/train", "--val-data", "val.npy"]
    ours = our_loss(name, "--init", base, *data, "--lora", 8, "--steps", 6, "--lr", 1e-2)
    compare_export(name, ours, name, tokens=tokens)
    assert len(transformers.AutoTokenizer.from_pretrained(f"{name} export")) == 259


def their_adapter(model, kind, settings):
    name, base = f"{model}, {kind}", REFERENCE / model
    torch.manual_seed(0)
    made = peft.get_peft_model(load(base), peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    for weight in made.parameters():
        if weight.requires_grad:
            weight += 0.05 * torch.randn_like(weight)
    made.save_pretrained(name)
    try:
        ours = our_loss(f"{name} run", "--init", name, "--val-data", "val.txt", "--steps", 0)
    except subprocess.CalledProcessError as error:
        # Half of a tied pair is not what --lora-embeddings writes, so it may be refused.
        assert error.returncode == 2 and made.config.tie_word_embeddings, name
        assert kind in ("only the embedding", "only the head"), name
        return
    compare("we on PEFT's adapters", name, ours, peft.PeftModel.from_pretrained(load(base), name))
    compare_export(name, ours, name)


def large_export():
    """A Llama of 2 GB in fp32, written a tensor at a time."""
    dim, ffn, layers, vocab = 2048, 5632, 9, 32000
    shapes = {"model.embed_tokens": (vocab, dim), "model.norm": (dim,)}
    layer = {f"self_attn.{x}_proj": (dim, dim) for x in "qkvo"} | dict.fromkeys(NORMS[:2], (dim,))
    layer |= {"mlp.gate_proj": (ffn, dim), "mlp.up_proj": (ffn, dim), "mlp.down_proj": (dim, ffn)}
    shapes |= {f"model.layers.{n}.{k}": shape for n in range(layers) for k, shape in layer.items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        offsets = [end, end + 4 * math.prod(shape)]
        header[f"{name}.weight"] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
        end = offsets[1]
    Path("large").mkdir()
    sizes = {"hidden_size": dim, "intermediate_size": ffn, "num_hidden_layers": layers}
    sizes |= {"vocab_size": vocab, "num_attention_heads": 16, "num_key_value_heads": 16}
    Path("large/config.json").write_text(json.dumps(CONFIG | sizes))
    with open("large/model.safetensors", "wb") as file:
        text = json.dumps(header).encode()
        file.write(struct.pack("<Q", len(text)) + text)
        file.writelines(np.full(shape, 0.5, np.float32) for shape in shapes.values())

    # A child inherits its parent's peak, so a small Python stands between this one and the export.
    measure = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    measure += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    said = run(sys.executable, "-c", measure, *EXPORT, "large", "--out", "big", "--file-size", 0.2)
    peak, files = int(said.split()[-1]) * 1024, list(Path("big").glob("*.safetensors"))
    print(f"{end / 1e9:.1f} GB went into {len(files)} files, in {peak / 1e6:.0f} MB of memory")
    assert end > 2e9 and peak < 600e6 and max(file.stat().st_size for file in files) <= 200e6
    assert sum(len(safe_open(file, "pt").keys()) for file in files) == len(shapes)


if __name__ == "__main__":
    transformers.utils.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as work, torch.no_grad():
        os.chdir(work)
        Path("val.txt").write_bytes(bytes(TOKENS))
        for model in MODELS:
            our_adapters(model)
        for tied in (True, False):
            grown_vocabulary(tied)
        for model in MODELS[1:]:
            for kind, settings in SAVED_BY_PEFT.items():
                their_adapter(model, kind, settings)
        for kind, found in gaps.items():
            print(f"{kind}: {len(found)} cases, within {max(found.values()):.1e}")
        large_export()
    wrong = {(k, n): gap for k, x in gaps.items() for n, gap in x.items() if not gap < TOLERANCE}
    assert not wrong, wrong
