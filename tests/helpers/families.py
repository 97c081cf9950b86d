"""A small model of each family whose layers differ from Llama's, and an adapter for it.

They reuse the weights in tests/fixtures/reference, where make_families.py makes their curves.
"""

import json
import struct
from pathlib import Path

import numpy as np
from models import encode, write_model

REFERENCE = Path(__file__).resolve().parents[1] / "fixtures/reference"
SLIDES, FULL = "sliding_attention", "full_attention"
NO_WINDOW = {"sliding_window": ...}
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 11}
GRANITE = NO_WINDOW | {"model_type": "granite", "embedding_multiplier": 2, "logits_scaling": 1.3}
GRANITE |= {"residual_multiplier": 0.7, "attention_multiplier": 0.125}
GRANITE4 = GRANITE | {"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2}
GRANITE4 |= {"num_local_experts": 0, "num_experts_per_tok": 0, "mamba_n_heads": 4}
GRANITE4 |= {"shared_intermediate_size": 48, "intermediate_size": 40}  # the second is not used
# name: whose weights it has, and what it changes in that config. An edit of ... removes its field.
FAMILIES = {
    "ministral": ("mistral", {"model_type": "ministral", "layer_types": [FULL, SLIDES]}),
    "mistral": ("mistral", {"layer_types": [SLIDES, FULL], "sliding_window": 9}),
    "qwen2": ("qwen2", QWEN_WINDOW | {"max_window_layers": 1, "layer_types": ...}),
    "qwen3": ("qwen3", QWEN_WINDOW | {"layer_types": [SLIDES, FULL]}),
    "smollm3": ("mistral", NO_WINDOW | {"model_type": "smollm3", "no_rope_layer_interval": 2}),
    "granite": ("mistral", GRANITE),
    "granite4": ("mistral", GRANITE4 | {"position_embedding_type": "rope"}),
    "granite4_no_rope": ("mistral", GRANITE4 | {"layer_types": [FULL] * 2}),
}


def read_bf16(model):
    data = (model / "model.safetensors").read_bytes()
    start = 8 + struct.unpack("<Q", data[:8])[0]
    tensors = {}
    for name, entry in json.loads(data[8:start]).items():
        if name != "__metadata__":
            first, end = entry["data_offsets"]
            bits = np.frombuffer(data[start + first : start + end], np.uint16).astype(np.uint32)
            tensors[name] = (bits << 16).view(np.float32).reshape(entry["shape"])
    return tensors


def write_family(folder, name, **more):
    """The config is silent on RoPE's theta, so each family has its own default."""
    source, edits = FAMILIES[name]
    config = json.loads((REFERENCE / source / "config.json").read_text())
    config |= dict.fromkeys(["architectures", "rope_parameters", "transformers_version"], ...)
    config |= {"pad_token_id": 0} | edits | more
    tensors = read_bf16(REFERENCE / source)
    if edits.get("model_type") == "granitemoehybrid":
        for layer in ("model.layers.0", "model.layers.1"):
            gate, up, down = (
                tensors.pop(f"{layer}.mlp.{part}_proj.weight") for part in ("gate", "up", "down")
            )
            tensors[f"{layer}.shared_mlp.input_linear.weight"] = np.concatenate([gate, up])
            tensors[f"{layer}.shared_mlp.output_linear.weight"] = down
    return write_model(folder, {k: v for k, v in config.items() if v != ...}, tensors, "BF16")


def write_family_adapter(folder, base):
    """For every matrix of the layers. Unlike random numbers, sines are the same in any NumPy."""
    halves, targets = {}, set()
    for name, weight in read_bf16(base).items():
        if weight.ndim == 2 and "layers" in name:
            targets.add(name.split(".")[-2])
            for half, shape in {"A": (8, weight.shape[1]), "B": (len(weight), 8)}.items():
                key = "base_model.model." + name.replace(".weight", f".lora_{half}.weight")
                angles = (np.arange(np.prod(shape)) + len(halves)) ** 2.0
                halves[key] = 0.07 * np.sin(angles).reshape(shape)
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 8, "lora_alpha": 12}
    settings |= {"target_modules": sorted(targets), "base_model_name_or_path": str(base)}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    (folder / "adapter_model.safetensors").write_bytes(encode(halves))
    return folder
