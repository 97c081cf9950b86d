"""Tunes SmolLM2-135M by the docs' recipe, on conversations with two tokens that it lacks and one
whose row is zero. transformers must then write those tokens, and give our validation loss.
transformers-check runs it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers_check import ENV, ROOT

sys.path.insert(0, str(ROOT / "tests/helpers"))
from chats import chat, served  # noqa: E402

BASE, NEW, TOLERANCE = "HuggingFaceTB/SmolLM2-135M", ["<gene>", "<dose>"], 1e-3
PREPARE = f"python {ROOT}/data/prepare.py --tokenizer chat --pack 128 --val-fraction 0"


def records(numbers):
    return [chat(f"How much of gene {n}?", f"<gene>{n}<dose>{2 * n} mg") for n in numbers]


with tempfile.TemporaryDirectory() as work, torch.no_grad():
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(f"{BASE}-Instruct")
    tokenizer.add_tokens(NEW)
    opening = tokenizer.convert_tokens_to_ids("<|im_start|>")
    model.get_input_embeddings().weight[opening] = 0
    model.save_pretrained(f"{work}/base")
    AutoTokenizer.from_pretrained(BASE).save_pretrained(f"{work}/base")
    tokenizer.save_pretrained(f"{work}/chat")
    for name, numbers in (("a", range(200)), ("b", range(200, 208))):
        Path(work, f"{name}.jsonl").write_text("\n".join(map(json.dumps, records(numbers))))
    for command in (
        f"{PREPARE} a.jsonl --out a",
        f"{PREPARE} b.jsonl --out b",
        f"{ROOT}/build/cpu/train --init base --lr 1e-3 --data a/train --val-data b/train "
        "--seq-len 128 --steps 30 --val-windows all --out run",
    ):
        subprocess.run(command.split(), cwd=work, env=ENV, check=True)

    tuned = AutoModelForCausalLM.from_pretrained(f"{work}/run/latest")
    tokenizer = AutoTokenizer.from_pretrained(f"{work}/run/latest")
    losses = []
    for prompt, answer in (pair for r in records(range(200, 208)) for pair in served(tokenizer, r)):
        logits = tuned(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1].double()
        losses += torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none")
    written = tuned.generate(torch.tensor([prompt]), max_new_tokens=20, do_sample=False)
    text = tokenizer.decode(written[0, len(prompt) :])
    ours = json.loads(Path(work, "run/log.jsonl").read_text().splitlines()[-1])["val_loss"]
    gap = abs(ours - np.mean(losses))
    print(f"{BASE} with new tokens: loss {ours:.6f}, gap {gap:.1e}; it writes {text!r}")
    assert gap < TOLERANCE and all(token in text for token in NEW)
