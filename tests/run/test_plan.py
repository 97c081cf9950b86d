"""--plan, against counts made here and against real runs."""

import json
import random
import re
import shutil

import pytest
from harness import REFERENCE, SMALL, refused, train


def plan(flags, backend="cpu"):
    return json.loads(train(f"{flags} --json", backend).stdout)


def write_documents(path, size, mean, seed):
    rng = random.Random(seed)
    data = bytes(46 if rng.random() < 1 / mean else 97 for _ in range(size))
    path.write_bytes(data)
    return data


@pytest.mark.parametrize(
    "layout, pairs, imbalance",
    [("contiguous", [10, 26], 26 / 18), ("zigzag", [18, 18], 1), ("striped", [16, 20], 20 / 18)],
)
def test_eight_tokens_on_two_ranks(layout, pairs, imbalance):
    found = plan(f"--plan 2 --seq-len 8 --layout {layout}")
    assert (found["backend"], found["pairs"]) == ("cpu", pairs)
    assert found["imbalance"] == pytest.approx(imbalance)


@pytest.mark.parametrize("seq_len, ring, chunk", [(97, 3, 5), (200, 4, 32), (5, 7, 1)])
def test_pairs_equal_a_count_of_the_mask(tmp_path, seq_len, ring, chunk):
    data = write_documents(tmp_path / "d.txt", 300, 20, seq_len)
    order = [*range(ring), *reversed(range(ring))]
    owner = [order[p // chunk % len(order)] for p in range(seq_len)]
    pairs = [[0] * ring for _ in range(ring)]  # [rank][step]
    for query in range(seq_len):
        for key in range(max(data.rfind(46, 0, query + 1), 0), query + 1):
            pairs[owner[query]][(owner[query] - owner[key]) % ring] += 1

    found = plan(
        f"--plan {4 * ring} --dp 2 --attention hybrid --ulysses-degree 2 --chunk {chunk} "
        f"--seq-len {seq_len} --data {tmp_path}/d.txt --doc-token 46 --no-shuffle"
    )
    assert found["pairs"] == [sum(steps) for steps in pairs for _ in range(2)] * 2
    slowest = sum(map(max, zip(*pairs, strict=True)))
    assert found["imbalance"] == pytest.approx(slowest / (sum(map(sum, pairs)) / ring))


def test_the_default_layout_is_balanced(tmp_path):
    assert plan("--plan 8 --seq-len 64k")["imbalance"] <= 1.05
    for seed in range(5):
        write_documents(tmp_path / "d.txt", 70_000, 8192, seed)
        flags = f"--plan 8 --seq-len 64k --data {tmp_path}/d.txt --doc-token 46"
        assert plan(flags)["imbalance"] <= 1.10
        assert plan(f"{flags} --chunk 4k")["imbalance"] > 1.10


@pytest.mark.parametrize(
    "backend, ranks, flags",
    [
        ("cpu", 3, ""),
        ("cpu", 2, "--attention ulysses --recompute"),
        ("cpu", 4, "--attention hybrid --bitwise 8"),
        ("emu", 6, "--attention hybrid"),
    ],
)
def test_planned_bytes_equal_those_that_a_run_counts(text, tmp_path, backend, ranks, flags):
    """The trace records every transfer as the back end starts it."""
    flags += f" {SMALL} --seq-len 50 --threads 1"
    planned = plan(f"{flags} --plan {ranks}", backend)
    train(f"{flags} --data {text} --steps 1 --trace {tmp_path}/t.json", backend, ranks)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    counted = []
    for pid in sorted({e["pid"] for e in events}):
        spans = [e for e in events if e["pid"] == pid and e["ph"] == "X"]
        forward = spans[: [e["name"] for e in spans].index("loss")]
        counted.append(sum(e.get("args", {}).get("bytes", 0) for e in forward) / 2)  # two layers
    assert counted == planned["bytes_sent"] and min(counted) > 0


def test_a_large_plan_compares_the_methods():
    output = train("--plan 64 --model 1b --seq-len 1M --recompute", "emu").stdout
    assert re.findall(r"(\d+) x (\d+) +\d", output) == [
        ("64", "1"),
        ("32", "2"),
        ("16", "4"),
        ("8", "8"),
    ]
    assert "0-8191 1040384-1048575" in output


def test_planned_memory_falls_with_ranks_and_recompute():
    def activations(flags):
        flags += " --layers 8 --dim 256 --kv-heads 2 --ffn 768 --threads 1"
        long, short = (plan(f"{flags} --seq-len {t}")["memory_bytes"][0] for t in ("8k", 64))
        return long - short

    one = activations("--plan 1")
    assert activations("--plan 4") <= 0.35 * one
    assert activations("--plan 4 --bitwise 8") <= 0.35 * activations("--plan 1 --bitwise 8")
    assert activations("--plan 1 --recompute") <= 0.5 * one


def test_cuda_holds_18_bytes_for_each_parameter():
    memory = plan("--plan 1 --model 1b --seq-len 1", "emu")["memory_bytes"][0]
    assert memory / 1_235_814_400 == pytest.approx(18, abs=0.05)


EIGHT_H100 = "--plan 8 --model 8b --gpu h100 --attention ulysses --fsdp all"


def test_a_card_gives_one_plan_on_every_build():
    flags = "--plan 64 --model 1b --seq-len 1M --recompute"
    on_a_laptop = plan(f"{flags} --gpu h100")
    assert on_a_laptop == plan(f"{flags} --gpu H100", "emu")
    assert on_a_laptop["memory_bytes"] == plan(flags, "emu")["memory_bytes"]
    assert "h100" in refused(f"{flags} --gpu h1000")


def test_a_plan_needs_only_a_model_s_config(tmp_path):
    shutil.copy(REFERENCE / "llama/config.json", tmp_path)
    flags = "--plan 2 --gpu a100-40 --init"
    assert plan(f"{flags} {tmp_path}") == plan(f"{flags} {REFERENCE}/llama")


def test_the_verdict():
    flags = f"{EIGHT_H100} --host-memory 1700"
    found = plan(f"{flags} --seq-len 1M")
    longest = found["longest_seq_len"]
    assert [plan(f"{flags} --seq-len {longest + n}")["fits"] for n in (0, 1)] == [True, False]
    tokens, weights = 1 << 20, 8_030_261_248 - 128_256 * 4096
    flops = 6 * weights * tokens + 14 * 32 * 4096 * tokens * (tokens + 1) / 2
    assert found["flops"] == pytest.approx(flops, rel=1e-9)
    # This run must recompute, which repeats all products but the head's and each down_proj's.
    assert found["recompute"]
    flops += 2 * tokens * (weights - 128_256 * 4096 - 32 * 14336 * 4096)
    assert found["seconds_per_step"] == pytest.approx(flops / (8 * 0.5 * 989e12), rel=1e-9)
    hours = f"{900 * found['seconds_per_step'] / 3600:.3g} hours"
    assert f"900 steps takes {hours}" in train(f"{flags} --seq-len 1M --steps 900").stdout
    repeated = plan(f"{EIGHT_H100} --seq-len 1M --host-memory 300")
    assert 1.25 < repeated["seconds_per_step"] / found["seconds_per_step"] < 4.5 / 3.5


@pytest.mark.parametrize(
    "flags, kernels, share, teraflops",
    [
        ("--gpu h100", "Hopper", 0.5, 989),
        ("--gpu h100 --kernels portable", "portable", 0.3, 989),
        ("--gpu h100 --head-dim 32", "portable", 0.3, 989),
        ("--gpu b200", "portable", 0.15, 2250),
        ("--gpu 5090", "portable", 0.4, 209),
        ("--gpu l40s", "portable", 0.4, 362),
    ],
)
def test_the_assumed_speed_follows_the_kernels(flags, kernels, share, teraflops):
    flags += " --plan 1 --model 1b"
    found = plan(flags)
    assert found["flops"] / found["seconds_per_step"] == pytest.approx(share * teraflops * 1e12)
    assert f"with the {kernels} kernels" in train(flags).stdout


def test_a_plan_refuses_kernels_that_the_card_cannot_run():
    assert "b200 has 10.0" in refused("--plan 1 --model 1b --gpu b200 --kernels hopper")


@pytest.mark.parametrize(
    "flags, ranks, words",
    [
        ("--layers 1000 --dim 65536 --head-dim 64 --ffn 65536", 1, "bytes). --plan shows"),
        ("--layers 1000 --ffn 1000000 --dim 2 --heads 1 --seq-len 16k", 2, "--plan shows"),
        ("--memory 0.02", 1, "by --memory. It would fit with --memory 1. It would fit with --seq"),
    ],
)
def test_a_run_that_cannot_fit_is_refused(text, flags, ranks, words):
    line = refused(f"--data {text} {flags}", ranks=ranks)
    assert words in line and len(re.findall(r"\(\d+ bytes\)", line)) == 2


def test_the_plan_is_of_the_first_window(tmp_path):
    (tmp_path / "d.txt").write_bytes(b"a" * 8 + b"." * 800)
    flags = f"--plan 2 --seq-len 8 --data {tmp_path}/d.txt --doc-token 46"
    assert plan(flags)["pairs"] == [18, 18]


@pytest.mark.parametrize("layout", ["contiguous", "zigzag", "striped"])
def test_a_thousand_ranks(layout):
    ranks, tokens = 1024, 1 << 24
    rows = tokens // ranks
    found = plan(f"--plan {ranks} --seq-len 16M --layout {layout}")
    triangle, mean = rows * (rows + 1) // 2, tokens * (tokens + 1) // 2 // ranks
    pairs, elapsed = {
        "contiguous": ([triangle + r * rows**2 for r in range(ranks)], triangle + 1023 * rows**2),
        "zigzag": ([mean] * ranks, mean),
        "striped": (
            [ranks * (triangle - rows) + (r + 1) * rows for r in range(ranks)],
            ranks * triangle,
        ),
    }[layout]
    assert found["pairs"] == pairs and found["imbalance"] == pytest.approx(elapsed / mean)


@pytest.mark.parametrize("layout", ["contiguous", "striped"])
def test_pairs_of_the_other_layouts(tmp_path, layout):
    data = write_documents(tmp_path / "d.txt", 300, 20, 1)
    pairs = [[0] * 5 for _ in range(5)]  # [rank][step]
    owner = [p % 5 if layout == "striped" else p // 20 for p in range(98)]
    for query in range(98):
        for key in range(max(data.rfind(46, 0, query + 1), 0), query + 1):
            pairs[owner[query]][(owner[query] - owner[key]) % 5] += 1
    flags = f"--plan 5 --seq-len 98 --data {tmp_path}/d.txt --doc-token 46 --no-shuffle"
    found = plan(f"{flags} --layout {layout}")
    assert found["pairs"] == list(map(sum, pairs))
    slowest = sum(map(max, zip(*pairs, strict=True)))
    assert found["imbalance"] == pytest.approx(slowest / (sum(found["pairs"]) / 5))


def test_sources_are_weighed_by_their_shares_in_any_order(tmp_path):
    (tmp_path / "long.txt").write_bytes(b"a" * 800)  # 18 pairs for each rank
    (tmp_path / "short.txt").write_bytes(b"." * 800)  # 4
    long, short = f"--data {tmp_path}/long.txt", f"--data {tmp_path}/short.txt"
    for data in (f"{long} {short} --mix 6,1", f"{short} {long} --mix 1,6"):
        assert plan(f"--plan 2 --seq-len 8 --doc-token 46 {data}")["pairs"] == [16, 16]


@pytest.mark.parametrize("adapters", ["", "--lora 8", "--lora 8 --lora-embeddings yes"])
def test_the_disk_that_a_checkpoint_takes(text, tmp_path, adapters):
    flags = f"--init {REFERENCE}/llama {adapters} --data {text} --seq-len 8 --steps 2"
    flags += f" --lr 0.01 --save-every 1 --out {tmp_path}"
    found = plan(f"{flags} --plan 1")
    train(flags)
    paths = [*tmp_path.glob("step-2/*.safetensors"), *tmp_path.glob("step-2/adamw.*")]
    files = [path.read_bytes() for path in paths]
    stored = sum(len(file) - 8 - int.from_bytes(file[:8], "little") for file in files)
    assert (found["checkpoint_bytes"], found["folder_bytes"]) == (stored, 2 * stored)


def test_70b_has_llama_s_parameters():
    assert plan("--plan 1 --model 70b --gpu 3090")["checkpoint_bytes"] == 12 * 70_553_706_496


def test_each_host_s_total():
    flags = "--plan 16 --model 8b --gpu h100 --attention hybrid --seq-len 2M --offload"
    found = plan(flags)
    assert found["host_total_bytes"] == 8 * found["host_bytes"][0] > 0
    assert f"{found['host_total_bytes'] / 2**30:.0f} GiB on each host of 8" in train(flags).stdout


def test_the_advice_for_an_unknown_card():
    flags = "--plan 1 --model 8b --lora 32 --seq-len 32k"
    assert "give --memory with 95% of its GiB less 2" in refused(f"{flags} --gpu 4080")
    found = plan(f"{flags} --gpu 4090 --memory {0.95 * 16 - 2}")
    assert found["fits"] and found["memory_bytes"][0] < 13.2 * 2**30
