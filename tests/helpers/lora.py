"""Writes small adapters in PEFT's format, and merges them by the definition."""

import json
from pathlib import Path

import numpy as np
from harness import read_log, train
from models import EMBEDDING, encode, make_tensors, write_model

PREFIX = "base_model.model."
SETTINGS, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
MATRICES = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
FIRST_A = f"{PREFIX}model.layers.0.self_attn.q_proj.lora_A.weight"
FIRST_B = FIRST_A.replace("lora_A", "lora_B")
BRIEF = "--seq-len 32 --threads 1"

# Settings that mean other maths than plain LoRA's, or another base.
OTHER_MATHS = [
    ("peft_type", "IA3"),
    ("rank_pattern", {"q_proj": 4}),
    ("alpha_pattern", {"q_proj": 4}),
    ("use_dora", True),
    ("use_qalora", True),
    ("use_of_tomorrow", True),
    ("bias", "all"),
    ("bias", "lora_only"),
    ("lora_bias", True),
    ("trainable_token_indices", [0]),
    ("layer_replication", [[0, 1]]),
    ("target_parameters", ["mlp.up_proj.weight"]),
    ("alora_invocation_tokens", [1]),
    ("fan_in_fan_out", True),
    *(("init_lora_weights", x) for x in ("pissa", "pissa_niter_4", "olora", "corda", "loftq")),
]


def make_halves(targets=MATRICES, rank=8):
    """A and B for the model of make_tensors."""
    rng, halves = np.random.default_rng(1), {}
    for name, weight in make_tensors().items():
        if name.split(".")[-2] in targets:
            for half, shape in {"A": (rank, weight.shape[1]), "B": (len(weight), rank)}.items():
                key = PREFIX + name.replace(".weight", f".lora_{half}.weight")
                halves[key] = rng.normal(0, 0.1, shape).astype(np.float32)
    return halves


def write_adapter(folder, base, tensors=None, **settings):
    """A setting of ... is left out."""
    Path(folder).mkdir(exist_ok=True)
    usual = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": MATRICES}
    settings = usual | {"base_model_name_or_path": str(base)} | settings
    Path(folder, SETTINGS).write_text(json.dumps({k: v for k, v in settings.items() if v != ...}))
    Path(folder, WEIGHTS).write_bytes(encode(make_halves() if tensors is None else tensors))
    return Path(folder)


def write_almost_the_base(folder):
    """The model of make_tensors, but for one value in its last token's row."""
    tensors = make_tensors()
    tensors[EMBEDDING][-1, -1] += 1
    return write_model(Path(folder), tensors=tensors)


def merged(tensors, halves, scale):
    """W + s B A, from a sum in fp64."""
    result = dict(tensors)
    for name, weight in tensors.items():
        a, b = (halves.get(PREFIX + name.replace(".weight", f".lora_{x}.weight")) for x in "AB")
        if a is not None:
            result[name] = (weight + scale * (b.astype(np.float64) @ a)).astype(np.float32)
    return result


def with_tensors(changes):
    def damage(folder):
        tensors = {k: x for k, x in (make_halves() | changes).items() if x is not None}
        (folder / WEIGHTS).write_bytes(encode(tensors))

    return damage


def renamed(old, new):
    names = make_halves()
    return with_tensors(dict.fromkeys(names) | {k.replace(old, new): x for k, x in names.items()})


def cut_short(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-9])


def with_settings(**changes):
    def damage(folder):
        settings = json.loads((folder / SETTINGS).read_text())
        (folder / SETTINGS).write_text(json.dumps(settings | changes))

    return damage


def on(module, inputs, outputs):
    halves = {"A": np.ones((8, inputs)), "B": np.ones((outputs, 8))}
    return with_tensors({f"{PREFIX}{module}.lora_{k}.weight": x for k, x in halves.items()})


# name: what it does to an adapter's folder, and a word of the error
DAMAGE = {
    "an adapter on the head": (on("lm_head", 64, 259), "lm_head"),
    "a layer too many": (on("model.layers.2.self_attn.q_proj", 64, 64), "layers.2"),
    "an A without its B": (with_tensors({FIRST_B: None}), "q_proj"),
    "a B without its A": (with_tensors({FIRST_A: None}), "q_proj"),
    "another shape": (with_tensors({FIRST_A: np.ones((8, 32))}), "q_proj"),
    "not a number": (with_tensors({FIRST_A: np.full((8, 64), np.nan)}), "q_proj"),
    "a stray tensor": (with_tensors({f"{PREFIX}score.weight": np.ones((2, 64))}), "score"),
    "a whole matrix": (
        with_tensors({FIRST_A.replace(".lora_A", ""): np.ones((64, 64))}),
        "q_proj.weight",
    ),
    "another prefix": (renamed(PREFIX, ""), "model.layers"),
    "the adapter's name": (renamed(".weight", ".default.weight"), "adapter"),
    "another rank": (with_settings(r=16), "lora_"),
    "no rank": (with_settings(r=0), "r is 0"),
    "alpha as a text": (with_settings(lora_alpha="16"), "lora_alpha"),
    "short weights": (cut_short(WEIGHTS), WEIGHTS),
    "short settings": (cut_short(SETTINGS), SETTINGS),
    "no weights": (lambda folder: (folder / WEIGHTS).unlink(), WEIGHTS),
}


def val_loss(model, data, out, flags="", backend="cpu"):
    train(f"--init {model} --val-data {data} --steps 0 {BRIEF} --out {out} {flags}", backend)
    return read_log(out)[-1]["val_loss"]
