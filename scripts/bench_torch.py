"""PyTorch's side of scripts/bench. Takes one JSON request as its argument, and prints JSON."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

KERNELS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def median_seconds(work: Callable[[], object], device: str, repeats: int, warmups: int) -> float:
    times = []
    for _ in range(warmups + repeats):
        start = time.perf_counter()
        work()
        if device == "cuda":
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times[warmups:])


def attention(r: dict[str, Any]) -> dict[str, float]:
    device = r["device"]
    dtype = torch.bfloat16 if device == "cuda" else torch.float32

    def tensor(heads: int) -> Any:
        shape = (1, heads, r["tokens"], r["head_dim"])
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    q, k, v, dout = (tensor(r[name]) for name in ("heads", "kv_heads", "kv_heads", "heads"))

    def forward() -> Any:
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=r["heads"] != r["kv_heads"]
        )

    def both() -> object:
        return torch.autograd.grad(forward(), (q, k, v), dout)

    with sdpa_kernel(KERNELS[r["kernel"]]):
        return {f.__name__: median_seconds(f, device, r["repeats"], 1) for f in (forward, both)}


def step(r: dict[str, Any]) -> dict[str, float]:
    """On a GPU: fp32 weights and optimizer with bf16 products, as the trainer has them."""
    from transformers import LlamaConfig, LlamaForCausalLM

    device, shape = r["device"], r["model"]
    config = LlamaConfig(
        num_hidden_layers=shape["layers"],
        hidden_size=shape["dim"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["kv-heads"],
        intermediate_size=shape["ffn"],
        vocab_size=shape["vocab"],
        max_position_embeddings=r["tokens"],
        tie_word_embeddings=True,
        use_cache=False,
        attn_implementation="sdpa",
    )
    model = LlamaForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, betas=(0.9, 0.95), fused=True)
    call = torch.compile(model) if r["compile"] else model
    tokens = torch.randint(256, (1, r["tokens"]), device=device)

    def train() -> object:
        with torch.autocast(device, torch.bfloat16) if device == "cuda" else nullcontext():
            loss = call(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        seconds = median_seconds(train, device, r["repeats"], 1)
    return {"tokens_per_s": r["tokens"] / seconds}


if __name__ == "__main__":
    request = json.loads(sys.argv[1])
    torch.set_num_threads(request["threads"])
    print(json.dumps({"attention": attention, "step": step}[request["task"]](request)))
