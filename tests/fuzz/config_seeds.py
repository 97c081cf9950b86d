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
EXTRAS: list[dict[str, object]] = [
    {"head_dim": 32, "num_key_value_heads": 2, "tie_word_embeddings": True, "rms_norm_eps": 1e-5},
    {"rope_theta": 1e5, "rope_scaling": {"type": "linear", "factor": 2}},
    {"rope_parameters": LLAMA3 | {"rope_theta": 5e5}, "max_position_embeddings": 131072},
    {"architectures": ["LlamaForCausalLM"], "attention_dropout": 0.0, "sliding_window": None},
]
for number, extra in enumerate(EXTRAS):
    Path(sys.argv[1], str(number)).write_text(json.dumps(BASE | extra))
