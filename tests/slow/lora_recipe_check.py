"""usage: python tests/slow/lora_recipe_check.py [FOLDER]

Runs the docs' recipe for LoRA as it is written. The validation loss must fall, and the export's
answers must end by themselves. FOLDER stands in for the data set where the hub cannot be reached.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from transformers import pipeline
from transformers_check import ENV, ROOT

QUESTIONS = ["Name three rivers.", "What is a noun?", "Give one tip for sleeping well."]
section = (ROOT / "docs/fine-tuning.md").read_text().partition("## Tuning a chat model")[2]
recipe = re.search(r"(?m)(^    .*\n)+", section)[0]

with tempfile.TemporaryDirectory() as work:
    links = {"train": ROOT / "build/cpu/train", "data": ROOT / "data", "scripts": ROOT / "scripts"}
    links |= {re.search(r"prepare.py (\S+)", recipe)[1]: Path(x).resolve() for x in sys.argv[1:]}
    for name, target in links.items():
        Path(work, name).parent.mkdir(exist_ok=True)
        Path(work, name).symlink_to(target)
    subprocess.run(["sh", "-e", "-c", recipe], cwd=work, env=ENV, check=True, timeout=3600)
    log = map(json.loads, Path(work, "runs/chat/log.jsonl").read_text().splitlines())
    losses = [step["val_loss"] for step in log if "val_loss" in step]
    print("validation losses:", losses)
    assert losses[-1] < losses[0]

    chat = pipeline("text-generation", f"{work}/runs/served")
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        prompt = chat.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )
        written = chat.model.generate(**prompt, max_new_tokens=400, do_sample=False)[0]
        print(repr(chat.tokenizer.decode(written[prompt["input_ids"].shape[1] :])))
        assert written[-1] == chat.tokenizer.eos_token_id
