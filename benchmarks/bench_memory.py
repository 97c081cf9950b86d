#!/usr/bin/env python3
"""Measures peak resident memory per rank on the CPU back end, beside what --plan says."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench_tools import MPIRUN, ROOT, output_of

TRAIN = ROOT / "build/cpu/train"
MIB = 1 << 20
DEEP = "--layers 8 --dim 256 --heads 4 --kv-heads 2 --ffn 768"
SMALL = "--layers 1 --dim 64 --heads 1 --head-dim 16 --ffn 256"


def measure(text: Path, ranks: int, tokens: int, flags: str) -> tuple[float, float]:
    """One step's (resident, planned) bytes. The former is that of the largest process."""
    argv = [str(TRAIN), "--seq-len", str(tokens), "--threads", str(max(1, 2 // ranks))]
    argv += flags.split()
    planned = json.loads(output_of([*argv, "--plan", ranks, "--json"]))["memory_bytes"][0]
    launch = [*MPIRUN, str(ranks), *argv, "--data", str(text), "--steps", "1"]
    with subprocess.Popen(launch, stdout=subprocess.DEVNULL) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"error: this failed: {' '.join(launch)}")
    return usage.ru_maxrss * 1024, planned


def main() -> None:
    output_of(["make", "-s", "-C", ROOT, "BACKEND=cpu"])
    deep = [(1, ""), (2, ""), (4, ""), (1, "--recompute"), (1, "--bitwise 8"), (4, "--bitwise 8")]
    tables = {
        DEEP: [(ranks, 8 << 10, extra) for ranks, extra in deep],
        SMALL: [(1, thousands << 10, "") for thousands in (8, 32, 80, 128)],
        f"{SMALL} --vocab 128256": [(1, 20 << 10, "")],
    }
    with tempfile.TemporaryDirectory() as scratch:
        text = Path(scratch, "text.txt")
        text.write_text("The quick brown fox jumps over the lazy dog. " * 4000)
        for model, runs in tables.items():
            print(f"\n`{model}`\n")
            print("| Ranks | Tokens | Flags | Peak | Less 64 tokens | Over plan | Over first row |")
            print("|---:|---:|---|---:|---:|---:|---:|")
            first = 0.0
            for ranks, tokens, extra in runs:
                peak, planned = measure(text, ranks, tokens, f"{model} {extra}")
                base, planned_base = measure(text, ranks, 64, f"{model} {extra}")
                grown = peak - base
                first = first or grown
                print(
                    f"| {ranks} | {tokens >> 10}k | {extra} | {peak / MIB:.0f} MiB "
                    f"| {grown / MIB:.0f} MiB | {grown / (planned - planned_base):.3f} "
                    f"| {grown / first:.3f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
