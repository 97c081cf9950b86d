"""PyTorch's side of scripts/bench. Its argument is a request in JSON.

For each line on its input it does the work, and prints a line of JSON.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# A request that names none gets the first that can run, which is the fastest.
KERNELS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
Work = Callable[[], dict[str, float]]


def attention(r: dict[str, Any]) -> Work:
    device = r["device"]
    dtype = torch.bfloat16 if device == "cuda" else torch.float32

    def tensor(heads: int) -> Any:
        shape = (1, heads, r["tokens"], r["head_dim"])
        return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)

    q, k, v, dout = (tensor(r[name]) for name in ("heads", "kv_heads", "kv_heads", "heads"))

    def stamp() -> Any:
        if device == "cpu":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def between(start: Any, end: Any) -> float:
        if device == "cpu":
            return float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def work() -> dict[str, float]:
        start = stamp()
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=r["heads"] != r["kv_heads"]
        )
        middle = stamp()
        torch.autograd.grad(out, (q, k, v), dout)
        return {"both": between(start, stamp()), "forward": between(start, middle)}

    return work


def step(r: dict[str, Any]) -> Work:
    """With autocast: fp32 weights and optimizer with bf16 products, as the trainer has them."""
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
    )
    with torch.device(device):
        model = LlamaForCausalLM(config)
    model.set_attn_implementation("sdpa")
    if r["lora"]:
        import peft

        if r["autocast"]:  # frozen weights need no fp32 copy; PEFT keeps its own in fp32
            model.to(torch.bfloat16)
        model = peft.get_peft_model(
            model, peft.LoraConfig(r=r["lora"], lora_alpha=32, target_modules="all-linear")
        )
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-3, betas=(0.9, 0.95), fused=True)
    call = torch.compile(model) if r["compile"] else model
    tokens = torch.randint(256, (1, r["tokens"]), device=device)

    def work() -> dict[str, float]:
        start = time.perf_counter()
        with torch.autocast(device, torch.bfloat16, enabled=r["autocast"]):
            loss = call(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # waits for the GPU
        return {"tokens_per_s": r["tokens"] / (time.perf_counter() - start)}

    return work


def main() -> None:
    request = json.loads(sys.argv[1])
    torch.set_num_threads(request["threads"])
    work = {"attention": attention, "step": step}[request["task"]](request)
    kernels = [kernel for name, kernel in KERNELS.items() if request.get("kernel", name) == name]
    with sdpa_kernel(kernels, set_priority=True):
        for _ in sys.stdin:
            print(json.dumps(work()), flush=True)


if __name__ == "__main__":
    main()
