"""Writes config.json files of transformers 4 and 5 into the folder that it is given."""

import json
import sys
from pathlib import Path

BASE = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 256,
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
MIXED = ["sliding_attention", "full_attention"]
KV_HEADS: dict[str, object] = {"num_key_value_heads": 2}
MULTIPLIERS: dict[str, object] = {"embedding_multiplier": 12, "residual_multiplier": 0.25}
MULTIPLIERS |= {"attention_multiplier": 0.0625, "logits_scaling": 4}
GRANITE4 = MULTIPLIERS | {"model_type": "granitemoehybrid", "num_local_experts": 0}
GRANITE4 |= {"shared_intermediate_size": 48}
EXTRAS: list[dict[str, object]] = [
    {"head_dim": 32, "num_key_value_heads": 2, "tie_word_embeddings": True, "rms_norm_eps": 1e-5},
    {"rope_theta": 1e5, "rope_scaling": {"type": "linear", "factor": 2}},
    {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "max_position_embeddings": 131072},
    {"architectures": ["LlamaForCausalLM"], "attention_dropout": 0.0, "sliding_window": None},
    {"model_type": "mistral", "sliding_window": 8, "layer_types": MIXED} | KV_HEADS,
    {"model_type": "ministral", "head_dim": 16, "layer_types": MIXED} | KV_HEADS,
    {"model_type": "qwen2", "use_sliding_window": True, "max_window_layers": 1} | KV_HEADS,
    {"model_type": "qwen3", "use_sliding_window": True, "layer_types": MIXED} | KV_HEADS,
    {"model_type": "smollm3", "no_rope_layers": [1, 0], "use_sliding_window": False},
    {"model_type": "smollm3", "no_rope_layer_interval": 2},
    {"model_type": "granite"} | MULTIPLIERS,
    GRANITE4 | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"},
    GRANITE4 | {"layer_types": ["full_attention"] * 2, "time_step_limit": [0.0, 1e9]},
]
for number, extra in enumerate(EXTRAS):
    Path(sys.argv[1], str(number)).write_text(json.dumps(BASE | extra))
