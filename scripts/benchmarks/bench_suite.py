"""Benchmarks. Each figure is a median of ratios, from rounds in which the two sides take turns."""

import argparse
import json
import os
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from itertools import product
from pathlib import Path

from bench_tools import (
    MPIRUN,
    ROOT,
    Figures,
    Samples,
    Side,
    Unavailable,
    compare,
    in_turns,
    output_of,
    row,
    worker,
)

# The last two are the presets 135m and 1b.
TINY = {"layers": 4, "dim": 256, "heads": 4, "kv-heads": 2, "ffn": 768, "vocab": 256}
SMALL = {"layers": 30, "dim": 576, "heads": 9, "kv-heads": 3, "ffn": 1536, "vocab": 49152}
LARGE = {"layers": 16, "dim": 2048, "heads": 32, "kv-heads": 8, "ffn": 8192, "vocab": 128256}
BUILD = os.environ.get("CONTEXT_BUILD", "build")
DOC_TOKEN = 10
K = 1024


def without_torch() -> Figures:
    raise Unavailable("--no-torch")


def make(backend: str, *programs: str) -> None:
    build = f"{BUILD}/{backend}"
    argv = ["make", "-s", "-C", ROOT, f"-j{os.cpu_count()}", f"BACKEND={backend}", f"BUILD={build}"]
    output_of([*argv, *(f"{build}/{program}" for program in programs)])


def flags_of(model: dict[str, int]) -> str:
    return " ".join(f"--{name} {value}" for name, value in model.items())


class Bench:
    def __init__(self, args: argparse.Namespace, scratch: Path) -> None:
        self.args, self.scratch = args, scratch
        self.gpu = args.backend == "cuda"
        self.build = ROOT / BUILD / args.backend
        self.model = TINY if not self.gpu else SMALL if args.quick else LARGE
        self.shrink = 4 if args.quick and not self.gpu else 1
        self.peak = 0.0  # FLOP/s of one core, or of the GPU

        # Letters, with a document token about every 1k of them.
        rng = random.Random(0)
        self.text = scratch / "text.txt"
        self.text.write_bytes(
            bytes(DOC_TOKEN if rng.random() < 1 / K else rng.randint(97, 122) for _ in range(K * K))
        )

    # ---- One measurement ----

    def kernels(self, *request: object) -> AbstractContextManager[Side]:
        return worker([self.build / "scripts/benchmarks/bench_kernels", *request])

    def torch(self, **request: object) -> AbstractContextManager[Side]:
        if self.args.no_torch:
            return nullcontext(without_torch)
        request = {"device": "cuda" if self.gpu else "cpu", **request}
        script = ROOT / "scripts/benchmarks/bench_torch.py"
        return worker([sys.executable, script, json.dumps(request)], Unavailable)

    def steps(self, tokens: int) -> int:
        if self.gpu:
            return 3
        return max(1, 16 * K // tokens // self.shrink) if self.model is TINY else 1

    def train(self, tokens: int, ranks: int = 1, threads: int = 1, flags: str = "") -> Figures:
        """Tokens a second after a warm-up step, and the share of the last step spent waiting."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as out:
            trace = Path(out, "trace.json")
            argv = [*MPIRUN, ranks] if ranks > 1 else []
            argv += [self.build / "train", "--data", self.text, "--seq-len", tokens]
            argv += ["--steps", 1 + self.steps(tokens), "--threads", threads, "--trace", trace]
            console = output_of([*argv, *f"{flags_of(self.model)} {flags}".split()])
            spans = [e for e in json.loads(trace.read_text())["traceEvents"] if e["ph"] == "X"]

        def median(pattern: str) -> float:
            return statistics.median(map(float, re.findall(pattern, console)[1:] or [0]))

        waited = sum(e["dur"] for e in spans if e["name"] == "wait") / ranks
        return {
            "tokens_per_s": median(r"(\d+) tokens/s"),
            "of_peak": median(r"([\d.]+)% of peak"),
            "waiting": waited / max(e["ts"] + e["dur"] for e in spans),
        }

    def in_turns(self, **sides: Side) -> dict[str, Samples]:
        return in_turns(self.args.rounds, sides)

    def compare_steps(self, measure: str, ours: Samples, other: Samples) -> None:
        compare(measure, ours["tokens_per_s"], other["tokens_per_s"], "{:.0f} tokens/s".format)

    # ---- Sections ----

    def ceiling(self) -> None:
        with self.kernels("ceiling") as ours:
            found = in_turns(25, {"ours": ours})["ours"]
        self.peak = statistics.median(found["gemm" if self.gpu else "fma"])
        if not self.gpu:
            row("Ceiling: FMA peak of one core", self.rate(self.peak))
        row("Ceiling: a large GEMM", self.rate(statistics.median(found["gemm"])))

    def rate(self, flops: float) -> str:
        text = f"{flops / 1e12:.0f} TFLOP/s" if self.gpu else f"{flops / 1e9:.1f} GFLOP/s"
        return f"{text} ({flops / self.peak:.0%})"

    def shape(self, tokens: int, head_dim: int) -> dict[str, int]:
        heads = 2048 // head_dim if self.gpu else 2
        return {"tokens": tokens, "heads": heads, "kv_heads": heads, "head_dim": head_dim}

    def time_attention(
        self,
        shape: dict[str, int],
        sides: dict[str, AbstractContextManager[Side]],
        pairs: list[tuple[str, str]],
    ) -> None:
        """Prints each pair of sides, or the first alone where the second cannot run."""
        tokens = shape["tokens"]
        # These turns are short, so there are more of them.
        rounds = self.args.rounds * (8 if tokens <= 4 * K else 5 if self.gpu else 3)
        with ExitStack() as stack:
            found = in_turns(rounds, {name: stack.enter_context(s) for name, s in sides.items()})

        forward = 4 * shape["heads"] * shape["head_dim"] * tokens * (tokens + 1) / 2
        passes = [("both", "forward + backward", 3.5 * forward)]
        for key, name, flop in [("forward", "forward", forward)] * self.gpu + passes:
            rates = {side: [flop / seconds for seconds in found[side][key]] for side in found}
            measure = f"Attention {name}, head size {shape['head_dim']}, {tokens // K}k"
            for ours, other in pairs:
                label = f"{measure}, {ours}" if self.gpu else measure
                if ours in rates and other in rates:
                    compare(f"{label}, against {other}", rates[ours], rates[other], self.rate)
                elif ours in rates:
                    row(label, self.rate(statistics.median(rates[ours])))

    def attention_case(self, tokens: int, head_dim: int) -> None:
        shape = self.shape(tokens, head_dim)
        sides = {
            f"PyTorch {name}": self.torch(task="attention", threads=1, kernel=name.lower(), **shape)
            for name in (["flash", "cuDNN"] if self.gpu else ["flash"])
        }
        pairs = [(kernels, other) for kernels in self.args.kernels for other in sides]
        for kernels in self.args.kernels:
            sides[kernels] = self.kernels("attention", *shape.values(), 1, kernels)
            if self.gpu and (tokens >= 64 * K or self.args.quick):
                ring = f"{kernels} in 8 zigzag shards"
                sides[ring] = self.kernels("attention", *shape.values(), 8, kernels)
                pairs.append((ring, kernels))
        self.time_attention(shape, sides, pairs)

    def tune(self) -> None:
        """Every row of the Hopper kernels' TUNINGS, against the first."""
        source = (ROOT / "attention/kernels/hopper/launch.cu").read_text()
        table = re.findall(r"^    \{(\{.*\}), (\{.*\})\},$", source, re.MULTILINE)
        programs = [f"tuning/{n}/bench_kernels" for n in range(len(table))]
        make(self.args.backend, *programs)
        for head_dim, tunings in zip((64, 128), zip(*table, strict=True), strict=True):
            for tokens in [16 * K] if self.args.quick else [16 * K, 64 * K]:
                shape = self.shape(tokens, head_dim)
                request = ["attention", *shape.values(), 1, "hopper"]
                sides: dict[str, AbstractContextManager[Side]] = {
                    tuning: worker([self.build / program, *request], Unavailable)
                    for tuning, program in zip(tunings, programs, strict=True)
                }
                self.time_attention(shape, sides, [(t, tunings[0]) for t in tunings[1:]])

    def attention(self) -> None:
        lengths = [16 * K, 64 * K, 128 * K] if self.gpu else [4 * K, 16 * K]
        for head_dim in (64, 128):
            for tokens in lengths[:1] if self.args.quick else lengths:
                self.attention_case(tokens, head_dim)

    def torch_steps(self, tokens: int, lora: int = 0) -> dict[str, Side]:
        """Each way for PyTorch to take a step, in a new process every time, as ours is."""

        def measure(compiled: bool, autocast: bool) -> Figures:
            request = {"task": "step", "model": self.model, "tokens": tokens, "compile": compiled}
            request |= {"threads": self.args.cores, "autocast": autocast, "lora": lora}
            with self.torch(**request) as side:
                rates = [side()["tokens_per_s"] for _ in range(self.steps(tokens))]
            return {"tokens_per_s": statistics.median(rates)}

        modes = {"eager PyTorch": False} | ({} if self.args.quick else {"torch.compile": True})
        return {
            f"{mode} in {precision}": partial(measure, compiled, precision == "bf16")
            for mode, compiled in modes.items()
            for precision in (["bf16"] if self.gpu else self.args.torch_precisions)
        }

    def gpu_step(self, tokens: int, name: str) -> None:
        step, theirs = f"{name} at {tokens // K}k", self.torch_steps(tokens)
        ours = {k: partial(self.train, tokens, flags=f"--kernels {k}") for k in self.args.kernels}
        bitwise = {
            f"{k} with --bitwise 8": partial(self.train, tokens, flags=f"--kernels {k} --bitwise 8")
            for k in ours
        }
        found = self.in_turns(**ours, **theirs, **bitwise)
        for exact, usual in zip(bitwise, ours, strict=True):
            peak = statistics.median(found[usual]["of_peak"])
            row(f"{step}, {usual}, share of the peak", f"{peak:.1f}%" if peak else "unknown")
            self.compare_steps(f"{step}, {exact}, against without", found[exact], found[usual])
        for other in [side for side in theirs if side in found]:
            for side in ours:
                self.compare_steps(f"{step}, {side}, against {other}", found[side], found[other])

    def cpu_steps(self, tokens: int, flags: str = "") -> dict[str, Side]:
        cores = self.args.cores
        return {
            f"{precision} on {ranks} rank{'s' * (ranks > 1)}": partial(
                self.train, tokens, ranks, cores // ranks, f"--precision {precision} {flags}"
            )
            for precision in ("fp32", "bf16")
            for ranks in sorted({1, cores})
        }

    def fastest(self, step: str, sides: dict[str, Side]) -> dict[str, Side]:
        """One round finds the way that will take turns with the other side's, if any can run."""
        rates = {side: found["tokens_per_s"][0] for side, found in in_turns(1, sides).items()}
        for side in rates:
            row(f"{step}, one round, {side}", f"{rates[side]:.0f} tokens/s")
        return {side: sides[side] for side in sorted(rates, key=rates.__getitem__)[-1:]}

    def race(self, step: str, ours: dict[str, Side], other: dict[str, Side]) -> None:
        for (a, first), (b, second) in product(ours.items(), other.items()):
            found = self.in_turns(a=first, b=second)
            self.compare_steps(f"{step}, {a}, against {b}", found["a"], found["b"])

    def cpu_step(self, tokens: int, name: str) -> None:
        step = f"{name} at {tokens // K}k"
        ours = self.fastest(step, self.cpu_steps(tokens))
        self.race(step, ours, self.fastest(step, self.torch_steps(tokens)))

    def step_case(self, tokens: int, name: str = "Step") -> None:
        (self.gpu_step if self.gpu else self.cpu_step)(tokens, name)

    def step(self) -> None:
        for tokens in [32 * K] if self.gpu else [K, 8 * K // self.shrink]:
            self.step_case(tokens)

    def preset(self) -> None:
        usual, self.model = self.model, SMALL
        self.step_case(2 * K, "Step of 135m")
        self.model = usual

    def lora(self) -> None:
        """Adapters of rank 16 on a new model of the shape of 135m."""
        usual, self.model = self.model, TINY if self.args.quick else SMALL
        base, step = self.scratch / "base", "Step with --lora 16 at 1k"
        argv = [self.build / "train", "--data", self.text, "--steps", 1, "--out", base]
        output_of([*argv, *flags_of(self.model).split()])
        ours = self.fastest(step, self.cpu_steps(K, f"--init {base}/latest --lr 1e-4 --lora 16"))
        full = {f"a full step in {name}": side for name, side in self.cpu_steps(K).items()}
        peft = {f"PEFT with {name}": side for name, side in self.torch_steps(K, 16).items()}
        for other in (peft, full):
            self.race(step, ours, self.fastest(step, other))
        self.model = usual

    def sharing(self) -> None:
        """What a run costs a machine on which two other processes keep one core busy."""

        def processor_time(*flags: object) -> Figures:
            before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            argv = [self.build / "train", "--data", self.text, "--steps", 200 // self.shrink]
            output_of([*argv, "--seq-len", 256, *flags])
            return {"seconds": sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before}

        with ExitStack() as stack:
            for _ in range(2):
                busy = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: 0"]))
                stack.callback(busy.kill)
                os.sched_setaffinity(busy.pid, [min(os.sched_getaffinity(0))])
            found = self.in_turns(all=processor_time, one=lambda: processor_time("--threads", 1))
        measure = "Processor time beside a busy core, default threads against 1, tiny at 256"
        compare(measure, found["all"]["seconds"], found["one"]["seconds"], "{:.2f} s".format)

    def scaling(self) -> None:
        tokens = 8 * K // self.shrink

        def apart() -> Figures:
            with ThreadPoolExecutor(2) as pool:
                runs = list(pool.map(self.train, [tokens, tokens]))
            return {"tokens_per_s": sum(run["tokens_per_s"] for run in runs)}

        found = self.in_turns(
            apart=apart,
            ring=lambda: self.train(tokens, 2),
            ulysses=lambda: self.train(tokens, 2, flags="--attention ulysses"),
            bitwise=lambda: self.train(tokens, 2, flags="--bitwise 8"),
            fsdp=lambda: self.train(tokens, 2, flags="--fsdp all"),
            one=lambda: self.train(tokens, 1, 1, "--kv-heads 1 --layers 1"),
            two=lambda: self.train(tokens, 1, 2, "--kv-heads 1 --layers 1"),
        )
        at = f"{tokens // K}k"
        for method in ("ring", "ulysses"):
            measure = f"2 ranks, {method}, against 2 separate runs at once, {at}"
            self.compare_steps(measure, found[method], found["apart"])
            waiting = statistics.median(found[method]["waiting"])
            row("  of which waiting for transfers", f"{waiting:.1%}")
        for side, flag in (("bitwise", "--bitwise 8"), ("fsdp", "--fsdp all")):
            self.compare_steps(f"{flag} against usual, 2 ranks, {at}", found[side], found["ring"])
        self.compare_steps(f"2 threads against 1, one KV head, {at}", found["two"], found["one"])

    def window(self) -> None:
        """A Mistral of the usual sizes, made by renaming a new Llama."""
        tokens, out = 8 * K // self.shrink, self.scratch / "mistral"
        argv = [self.build / "train", "--data", self.text, "--steps", 1, "--out", out]
        output_of([*argv, *flags_of(self.model).split()])
        config = out / "latest/config.json"
        changes = {"model_type": "mistral", "sliding_window": 512}
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

        def seconds(length: int) -> Figures:
            found = self.train(length, 2, flags=f"--init {out}/latest --lr 1e-4")
            return {"seconds": length / found["tokens_per_s"]}

        found = self.in_turns(long=lambda: seconds(4 * tokens), short=lambda: seconds(tokens))
        measure = f"Step under a window of 512, 2 ranks, {4 * tokens // K}k against {tokens // K}k"
        compare(measure, found["long"]["seconds"], found["short"]["seconds"], "{:.2f} s".format)

    def layouts(self) -> None:
        tokens = 16 * K // self.shrink
        found = self.in_turns(
            zigzag=lambda: self.train(tokens, 2),
            contiguous=lambda: self.train(tokens, 2, flags="--layout contiguous"),
            packed=lambda: self.train(tokens, 2, flags=f"--doc-token {DOC_TOKEN}"),
        )
        at = f"2 ranks, {tokens // K}k"
        self.compare_steps(f"Zigzag against contiguous, {at}", found["zigzag"], found["contiguous"])
        self.compare_steps(
            f"Documents of about 1k against one, {at}", found["packed"], found["zigzag"]
        )


def main() -> None:
    sections = [
        "attention",
        "step",
        "preset",
        "lora",
        "sharing",
        "scaling",
        "layouts",
        "window",
        "tune",
    ]
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--backend", choices=["cpu", "cuda"], help="default: cuda, given a GPU")
    parser.add_argument(
        "--kernels", choices=["portable", "hopper"], help="on a GPU; default: all that it can run"
    )
    parser.add_argument("--cores", type=int, default=2, help="for whole steps (default 2)")
    parser.add_argument("--rounds", type=int, help="default 3; attention takes a multiple")
    parser.add_argument("--quick", action="store_true", help="one round of the shorter cases")
    parser.add_argument("--no-torch", action="store_true", help="leave out PyTorch's side")
    args = parser.parse_args()
    # Without bf16 instructions, autocast takes many times as long as fp32.
    has_bf16 = "bf16" in Path("/proc/cpuinfo").read_text()
    args.torch_precisions = ["fp32", "bf16"][: 1 + has_bf16]
    if unknown := set(args.sections) - set(sections):
        parser.error(f"no section is called {unknown.pop()}; there are {', '.join(sections)}")
    if args.cores < 1 or args.rounds is not None and args.rounds < 1:
        parser.error("--cores and --rounds are 1 or more")
    args.rounds = args.rounds or (1 if args.quick else 3)
    query = "nvidia-smi --query-gpu=compute_cap --format=csv,noheader"
    capability = re.match(r"\d+\.\d", subprocess.getoutput(query))
    args.backend = args.backend or ("cuda" if capability else "cpu")
    hopper = args.backend == "cuda" and capability is not None and capability[0] == "9.0"
    if not hopper and (args.kernels == "hopper" or "tune" in args.sections):
        parser.error("the Hopper kernels need the cuda back end and an H100 or H200")
    args.kernels = [args.kernels] if args.kernels else ["portable", "hopper"][: 1 + hopper]

    make(args.backend, "train", "scripts/benchmarks/bench_kernels")
    if args.backend == "cpu":  # both sides get the same cores
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: max(2, args.cores)])
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(args, Path(scratch))
        print(output_of([bench.build / "train", "--data", bench.text, "--steps", 1]).split("\n")[0])
        row("Measure", "Ours", "Other", "Ratio", "Middle half")
        row("---", "---:", "---:", "---:", "---:")
        bench.ceiling()
        # Ranks that share one GPU say nothing about speed; scripts/gpu-check measures real scaling.
        for section in args.sections or sections[: 2 if bench.gpu else -1]:
            getattr(bench, section)()


if __name__ == "__main__":
    try:
        main()
    except RuntimeError as error:
        sys.exit(f"error: {str(error).removeprefix('error: ')}")
