"""Draws the pictures of docs/tour.md from the real code.

After scripts/setup test:  scripts/python matplotlib docs/pictures/draw.py [FOLDER]
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.animation import FuncAnimation
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

sys.path.append(str(Path(__file__).resolve().parents[2] / "scripts/benchmarks"))
from bench_tools import MPIRUN, ROOT, output_of  # noqa: E402

BUILD = ROOT / "build/cpu"
RANK_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7"]
RANK_LEGEND = [Patch(color=colour, label=f"rank {r}") for r, colour in enumerate(RANK_COLOURS)]
SPAN_COLOURS = {
    "attention": "#0072b2",
    "attention backward": "#56b4e9",
    "other compute": "#bbbbbb",
    "wait": "#d55e00",
    "transfer in flight": "#009e73",
}


def show_cells(axes: Any, by_rank: Any, faint: Any = None) -> None:
    """Colours the cells that each rank's boolean grid marks."""
    image = np.ones((*by_rank.shape[1:], 3))
    if faint is not None:
        image[faint] = 0.9
    for cells, colour in zip(by_rank, RANK_COLOURS, strict=True):
        image[cells] = to_rgb(colour)
    axes.imshow(image, aspect="auto", interpolation="nearest")


def save(figure: Figure, legend: list[Patch], path: Path) -> None:
    figure.legend(handles=legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.savefig(path, dpi=90, metadata={"Software": None})


def steps_of(data: dict[str, Any], layout: str) -> Any:
    return np.array(data[layout]).reshape(-1, data["tokens"], data["tokens"])


def draw_layouts(data: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    for axes, name in zip(figure.subplots(1, 3), ("contiguous", "zigzag", "striped"), strict=True):
        owned = steps_of(data, name) > 0
        show_cells(axes, owned)
        pairs = ", ".join(str(cells.sum()) for cells in owned)
        axes.set(title=f"{name}\npairs: {pairs}", xlabel="key", ylabel="query")
    save(figure, RANK_LEGEND, path)


def draw_ring(data: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(10, 6), layout="constrained")
    for row, name in zip(figure.subplots(2, 4), ("contiguous", "zigzag"), strict=True):
        steps = steps_of(data, name)
        for step, axes in enumerate(row):
            show_cells(axes, steps == step + 1, faint=steps.any(axis=0))
            pairs = ", ".join(str(cells.sum()) for cells in steps == step + 1)
            axes.set(title=f"step {step}\npairs: {pairs}", xticks=[], yticks=[])
            axes.set_xlabel("key")
        row[0].set_ylabel(f"{name}\nquery")
    save(figure, RANK_LEGEND, path)


def draw_ranks(axes: Any, key_shards: list[int], moved: float) -> None:
    """Four ranks on a circle, and the keys that each holds, `moved` of the way to the next."""
    circle = np.linspace(0, 2 * np.pi, 100)
    axes.plot(0.62 * np.sin(circle), 0.62 * np.cos(circle), color="0.8")
    for rank, shard in enumerate(key_shards):
        for name, radius, turn, owner in (
            (f"rank {rank}\nQ{rank}", 1.15, rank, rank),
            (f"K{shard} V{shard}", 0.62, rank + moved, shard),
        ):
            box = {"boxstyle": "round,pad=0.4", "color": RANK_COLOURS[owner]}
            x, y = radius * np.sin(turn * np.pi / 2), radius * np.cos(turn * np.pi / 2)
            axes.text(x, y, name, ha="center", va="center", color="white", weight="bold", bbox=box)
    axes.set(xlim=(-1.45, 1.45), ylim=(-1.45, 1.45), aspect="equal")
    axes.axis("off")


def animate_ring(data: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(8, 3.8))
    ring, pairs = figure.subplots(1, 2)
    figure.subplots_adjust(0, 0.08, 0.98, 0.9, 0.1)
    steps = steps_of(data, "contiguous")

    def draw(frame: tuple[int, float]) -> Any:
        step, moved = frame
        ring.clear(), pairs.clear()
        draw_ranks(ring, [shards[step] for shards in data["key shards"]], moved)
        ring.set_title("pass K and V on" if moved else f"step {step}: attend")
        show_cells(pairs, (steps > 0) & (steps <= step + 1), faint=steps.any(axis=0))
        pairs.set(title="pairs computed so far, by rank", xlabel="key", ylabel="query")
        pairs.set(xticks=[], yticks=[])

    frames = [(step, moved) for step in range(4) for moved in (*[0] * 7, 0.2, 0.4, 0.6, 0.8)]
    animation = FuncAnimation(figure, draw, frames[:-4] + [(3, 0)] * 6)
    animation.save(path, writer="pillow", fps=6, dpi=80)


def draw_memory(path: Path) -> None:
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    axes, lengths = figure.subplots(), [2**n for n in range(12, 25)]
    plans = {
        "1 GPU": "--plan 1",
        "8 GPUs, each with all the weights": "--plan 8 --fsdp 1",
        "64 GPUs, each with all the weights": "--plan 64 --fsdp 1",
        "64 GPUs, with --fsdp all --recompute": "--plan 64 --fsdp all --recompute",
    }
    for (label, flags), colour in zip(plans.items(), RANK_COLOURS, strict=True):
        argv = [
            BUILD / "train",
            *f"{flags} --model 8b --gpu h100 --memory 1e9 --json --seq-len".split(),
        ]
        gib = [json.loads(output_of([*argv, n]))["memory_bytes"][0] / 2**30 for n in lengths]
        axes.plot(lengths, gib, label=label, color=colour)
    axes.axhline(80, color="0.5", linestyle=":", label="an H100")
    axes.set(xscale="log", yscale="log", xlabel="tokens in the sequence", ylabel="GiB on each GPU")
    axes.set_xticks(lengths[::2], ["4k", "16k", "64k", "256k", "1M", "4M", "16M"])
    axes.set_title("The 8b model in a ring, as --plan counts it")
    axes.minorticks_off()
    axes.legend(frameon=False)
    figure.savefig(path, dpi=90, metadata={"Software": None})


def draw_trade(data: dict[str, Any], method: str, path: Path) -> None:
    figure = Figure(figsize=(10, 2.6), layout="constrained")
    titles = {"before": "outside attention: some tokens", "after": "inside attention: some heads"}
    for axes, (when, title) in zip(figure.subplots(1, 2), titles.items(), strict=True):
        tags = np.arange(data["tokens"] * data["heads"]).reshape(-1, data["heads"]).T
        show_cells(axes, np.array([np.isin(tags, held) for held in data[f"{method} {when}"]]))
        axes.set(title=title, xlabel="position", ylabel="head", yticks=range(data["heads"]))
    save(figure, RANK_LEGEND, path)


def trace(layout: str) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "trace.json")
        flags = f"--seq-len 8k --layers 2 --steps 2 --layout {layout}".split()
        output_of(
            [*MPIRUN, 2, BUILD / "train", "--data", ROOT / "docs/tour.md", *flags, "--trace", path]
        )
        return [e for e in json.loads(path.read_text())["traceEvents"] if e["ph"] == "X"]


def draw_timeline(path: Path) -> None:
    figure = Figure(figsize=(10, 4.6), layout="constrained")
    lanes = [f"rank {rank} {lane}" for rank in (0, 1) for lane in ("compute", "transfer")]
    panels = figure.subplots(2, 1, sharex=True)
    for axes, layout in zip(panels, ("contiguous", "zigzag"), strict=True):
        for span in trace(layout):
            lane = span["tid"] - 1
            kind = span["name"] if span["name"] in SPAN_COLOURS else "other compute"
            colour = SPAN_COLOURS["transfer in flight" if lane % 2 else kind]
            width = max(span["dur"] / 1e3, 2 * (lane % 2))  # or most transfers would not show
            axes.barh(lane, width, left=span["ts"] / 1e3, color=colour)
        axes.set(title=layout, yticks=range(4), yticklabels=lanes, ylim=(3.6, -0.6))
    panels[1].set_xlabel("milliseconds")
    save(figure, [Patch(color=c, label=name) for name, c in SPAN_COLOURS.items()], path)


def main() -> None:
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else ROOT / "docs/pictures"
    folder.mkdir(parents=True, exist_ok=True)
    programs = ["build/cpu/train", "build/cpu/docs/pictures/facts"]
    output_of(["make", "-s", "-C", ROOT, "BACKEND=cpu", *programs])
    data = json.loads(output_of([*MPIRUN, 4, BUILD / "docs/pictures/facts"]))
    draw_layouts(data, folder / "layouts.png")
    draw_ring(data, folder / "ring.png")
    animate_ring(data, folder / "ring.gif")
    draw_memory(folder / "memory.png")
    for method in ("ulysses", "hybrid"):
        draw_trade(data, method, folder / f"{method}.png")
    draw_timeline(folder / "timeline.png")


if __name__ == "__main__":
    main()
