"""Models whose layers differ in their window or their RoPE, and Granite's multipliers."""

import json
import math
import re
import sys
from itertools import product

import pytest
from curves import BF16, FP32, GOLDEN_BF16, cases, edited, logged_the_curve
from families import FAMILIES, FULL, SLIDES, read_bf16, write_family, write_family_adapter
from harness import CUDA_SOURCE, ENV, REFERENCE, ROOT, SHARED, read_log, refused, script, train
from lora import val_loss
from safetensors.numpy import load_file

from context_tools.weights import checksum

CURVES = json.loads((REFERENCE / "families.json").read_text())
GOLDEN, TEXT = SHARED / "golden", REFERENCE / "text.txt"
NEEDS_SHARED = pytest.mark.skipif(not (GOLDEN / "granite").is_dir(), reason="needs ../shared")
QUICK = f"--data {TEXT} --seq-len 96 --steps 1 --lr 1e-3 --no-shuffle --threads 1"


def config_of(model):
    return json.loads((model / "config.json").read_text())


# ---- Curves ----


def follows(scratch, name, case, ranks, flags, backend):
    want, start = CURVES[f"{name}, {case}"], write_family(scratch / "model", name)
    if case == "adapter":
        start = write_family_adapter(scratch / "adapter", start)
    flags = f"--init {start} --data {TEXT} --out {scratch}/run --threads 1 {want['flags']} {flags}"
    train(flags, backend, ranks)
    logged_the_curve(scratch / "run", want, FP32 if backend == "cpu" else BF16)


@pytest.mark.parametrize(
    "case, ranks, layout",
    [("plain", 2, "zigzag"), ("yarn", 3, "contiguous"), ("adapter", 2, "striped")],
)
@pytest.mark.parametrize("name", FAMILIES)
def test_each_layout(tmp_path, name, case, ranks, layout):
    """The cases with YaRN and with an adapter have documents too."""
    follows(tmp_path, name, case, ranks, f"--layout {layout}", "cpu")


@pytest.mark.parametrize("backend", CUDA_SOURCE)
@pytest.mark.parametrize(
    "name, case, ranks, flags",
    [("mistral", "yarn", 3, "--layout contiguous --recompute"), ("granite4", "adapter", 1, "")],
)
def test_cuda_source(tmp_path, name, case, ranks, flags, backend):
    follows(tmp_path, name, case, ranks, flags, backend)


def follows_golden(scratch, family, run, spelling, ranks, flags, backend):
    folder = GOLDEN / family
    want, model = cases(folder)[run], edited(folder / "model", {}, scratch / "model")
    if spelling == "v4":
        (model / "config.json").write_text((folder / "config-v4.json").read_text())
    inputs = f"--init {model} --data {folder / want['data']} --out {scratch}/run --threads 1"
    train(f"{inputs} {want['flags']} {flags}", backend, ranks)
    logged_the_curve(scratch / "run", want, FP32 if backend == "cpu" else GOLDEN_BF16)


SPLITS = [
    (1, ""),
    (2, "--attention ulysses"),
    (3, "--layout striped"),
    (4, "--attention hybrid --recompute"),
    (5, "--layout contiguous"),
]
RUNS = {"smollm3": ["plain", "documents", "yarn"], "granite": ["plain", "documents"]}
SPELT = [(family, *rest) for family in RUNS for rest in product(RUNS[family], ["v4", "v5"])]


@NEEDS_SHARED
@pytest.mark.parametrize(
    "family, run, spelling, ranks, flags",
    [(*run, *SPLITS[n % len(SPLITS)]) for n, run in enumerate(SPELT)],
)
def test_curves_that_were_made_elsewhere(tmp_path, family, run, spelling, ranks, flags):
    assert list(cases(GOLDEN / family)) == RUNS[family]
    follows_golden(tmp_path, family, run, spelling, ranks, flags, "cpu")


@NEEDS_SHARED
@pytest.mark.parametrize("backend", CUDA_SOURCE)
@pytest.mark.parametrize(
    "family, run, spelling", [("smollm3", "yarn", "v4"), ("granite", "documents", "v5")]
)
def test_the_same_curves_in_bf16(tmp_path, family, run, spelling, backend):
    follows_golden(tmp_path, family, run, spelling, 1, "", backend)


@pytest.mark.parametrize("name", ["ministral", "smollm3", "granite4"])
def test_bitwise_gives_one_hash(tmp_path, name):
    flags = f"--init {write_family(tmp_path / 'model', name)} {QUICK} --steps 2 --doc-token 46"
    flags += " --rope-scaling yarn:2 --bitwise 4 --layout contiguous"
    found = set()
    for ranks, more in [(1, ""), (2, "--recompute")]:
        out = tmp_path / str(ranks)
        train(f"{flags} {more} --out {out}", ranks=ranks)
        curve = tuple((step["loss"], step["grad_norm"]) for step in read_log(out))
        found.add((curve, (out / "latest/model.safetensors").read_bytes()))
    assert len(found) == 1


# ---- Configs and checkpoints ----


@pytest.mark.parametrize(
    "name, edits, named",
    [
        ("granite4", {"num_local_experts": 4}, "num_local_experts is 4"),
        ("granite4", {"num_local_experts": ...}, "num_local_experts is 8"),
        ("granite4", {"layer_types": ["attention", "mamba"]}, 'layer 1 is of the type "mamba"'),
        ("granite4", {"layer_types": ["linear_attention", FULL]}, "linear_attention"),
        ("granite4", {"layer_types": ...}, "mamba"),
        ("granite4", {"layer_types": [FULL, SLIDES]}, SLIDES),
        ("granite4", {"layer_types": ["attention"]}, "layer_types is no list with one entry"),
        ("granite4", {"shared_intermediate_size": ...}, "[2048, 32]"),
        ("granite", {"logits_scaling": 0}, "logits_scaling is 0"),
        ("granite", {"attention_bias": True}, "attention_bias"),
        ("smollm3", {"layer_types": [FULL, SLIDES], "sliding_window": 8}, SLIDES),
        ("smollm3", {"use_sliding_window": True, "sliding_window": 8}, SLIDES),
        ("smollm3", {"no_rope_layers": [1]}, "no_rope_layers is no list with one entry"),
        ("smollm3", {"no_rope_layers": [1, 2]}, "no_rope_layers has 2"),
        ("smollm3", {"no_rope_layer_interval": 0}, "no_rope_layer_interval is 0"),
        ("ministral", {"layer_types": [FULL, "chunked_attention"]}, "chunked_attention"),
        ("ministral", {"layer_types": [FULL, "attention"]}, 'of the type "attention"'),
        ("ministral", {"head_dim": ...}, "head_dim is missing"),
        ("ministral", {"model_type": "ministral3"}, 'model_type is "ministral3"'),
        ("qwen3", {"layer_types": [FULL] * 3}, "layer_types is no list with one entry"),
    ],
)
def test_what_would_be_computed_differently_is_refused(tmp_path, name, edits, named):
    assert named in refused(f"--init {write_family(tmp_path / 'm', name, **edits)} {QUICK}")


@pytest.mark.parametrize("infinity", [math.inf, {"__float__": "Infinity"}], ids=["bare", "tagged"])
def test_a_limit_of_mamba_is_ignored(tmp_path, infinity):
    model = write_family(tmp_path / "model", "granite4", time_step_limit=[0.0, infinity])
    train(f"--init {model} {QUICK} --batch 2 --out {tmp_path}/run")
    want = CURVES["granite4, plain"]["loss"][0]
    assert read_log(tmp_path / "run")[0]["loss"] == pytest.approx(want, abs=FP32[0], rel=0)
    assert "time_step_limit" not in config_of(tmp_path / "run/latest")


def test_an_export_merges_an_adapter_into_the_fused_matrix(tmp_path):
    base = write_family(tmp_path / "base", "granite4", time_step_limit=[0.0, math.inf])
    adapter, out = write_family_adapter(tmp_path / "adapter", base), tmp_path / "export"
    export = [sys.executable, ROOT / "scripts/export", adapter, "--out", out, "--dtype", "fp32"]
    script(export, 0, env=ENV, timeout=60)
    assert set(load_file(out / "model.safetensors")) == set(read_bf16(base))
    assert "Infinity" not in (out / "config.json").read_text()
    without, adapted, merged = (
        val_loss(model, TEXT, tmp_path / f"on-{model.name}") for model in (base, adapter, out)
    )
    assert abs(merged - adapted) < FP32[0] and abs(without - adapted) > 1e-3


@pytest.mark.parametrize("name", ["ministral", "mistral"])
def test_a_model_with_no_window_is_saved_as_a_plain_mistral(tmp_path, name):
    """With layer_types, transformers takes it for a Ministral, and fails for want of a window."""
    model = write_family(tmp_path / "model", name, sliding_window=None)
    train(f"--init {model} {QUICK} --out {tmp_path}/run")
    saved = config_of(tmp_path / "run/latest")
    assert (saved["model_type"], saved["sliding_window"]) == ("mistral", None)
    assert "layer_types" not in saved


@pytest.mark.parametrize("with_init", [False, True])
def test_a_run_with_too_many_layer_types_resumes(tmp_path, with_init):
    """Version 0.2.0 took such a list from a model, and saved it."""
    model = write_family(tmp_path / "model", "qwen3", layer_types=[FULL] * 2)
    flags, latest = f"--init {model} {QUICK} --steps 2", tmp_path / "cut/latest"
    train(f"{flags} --out {tmp_path}/whole")
    train(f"{flags} --out {tmp_path}/cut --stop-after 1")
    for folder in (model, latest):
        config = config_of(folder) | {"layer_types": [FULL] * 3}
        (folder / "config.json").write_text(json.dumps(config))
    sums = json.loads((latest / "checksums.json").read_text())
    sums["config.json"] = f"{checksum((latest / 'config.json').read_bytes(), 0) % 2**64:016x}"
    (latest / "checksums.json").write_text(json.dumps(sums))
    train(f"{flags if with_init else ''} --out {tmp_path}/cut --resume")
    for file in ("model.safetensors", "config.json"):
        assert (latest / file).read_bytes() == (tmp_path / "whole/latest" / file).read_bytes()


def test_a_model_without_rope_keeps_its_config_under_the_flags_of_rope(tmp_path):
    flags = f"--init {write_family(tmp_path / 'model', 'granite4_no_rope')} {QUICK}"
    train(f"{flags} --out {tmp_path}/plain")
    train(f"{flags} --out {tmp_path}/scaled --rope-scaling yarn:4 --rope-theta 500")
    assert config_of(tmp_path / "scaled/latest") == config_of(tmp_path / "plain/latest")


def test_an_export_knows_that_smollm3_is_tied_unless_it_says_otherwise(tmp_path):
    model = write_family(tmp_path / "model", "smollm3", tie_word_embeddings=...)
    export = [sys.executable, ROOT / "scripts/export", model, "--out", tmp_path / "export"]
    script(export, 0, env=ENV, timeout=60)
    assert config_of(tmp_path / "export")["tie_word_embeddings"] is True


FACTORS = {"embedding": 2, "residual": 0.7, "scores": 0.125, "logits": 1.3}


@pytest.mark.parametrize(
    "name, banner, kinds, saved, change, named",
    [
        (
            "mistral",
            "ministral, with RoPE's theta at 10000; a sliding window of 9 in 1 of 2 layers\n",
            [[0], None, None],
            {"model_type": "ministral", "layer_types": [SLIDES, FULL]},
            {"layer_types": [FULL, SLIDES]},
            "sliding layers",
        ),
        (
            "smollm3",
            "smollm3, with RoPE's theta at 2e+06; no RoPE in 1 of 2 layers\n",
            [None, [1], None],
            {"architectures": ["SmolLM3ForCausalLM"], "rope_theta": 2e6},
            {"no_rope_layers": [0, 1]},
            "layers without RoPE",
        ),
        (
            "granite4_no_rope",
            "; no RoPE in 2 of 2 layers\n",
            [None, [0, 1], FACTORS],
            {"layer_types": ["attention"] * 2, "intermediate_size": 40},
            {"logits_scaling": 2},
            "multipliers",
        ),
    ],
    ids=["mistral", "smollm3", "granite4"],
)
def test_a_run_shows_and_keeps_its_kinds(tmp_path, name, banner, kinds, saved, change, named):
    model, whole, cut = write_family(tmp_path / "model", name), tmp_path / "whole", tmp_path / "cut"
    flags = f"--init {model} {QUICK} --steps 2 --resume"
    assert banner in train(f"{flags} --out {whole}").stdout
    settings = json.loads((whole / "run.json").read_text())
    assert [settings[k] for k in ("sliding_layers", "layers_without_rope", "multipliers")] == kinds
    assert {key: config_of(whole / "latest")[key] for key in saved} == saved
    assert set(load_file(whole / "latest/model.safetensors")) == set(read_bf16(model))

    train(f"{flags} --out {cut} --stop-after 1")
    other = write_family(tmp_path / "other", name, **change)
    assert named in refused(f"{flags} --out {cut} --init {other}")
    train(f"{flags} --out {cut}")
    for file in ("latest/model.safetensors", "latest/config.json"):
        assert (cut / file).read_bytes() == (whole / file).read_bytes()


def test_the_layer_has_no_test_of_a_family():
    names = r"famil|llama|mistral|ministral|qwen|smollm|granite|multipliers|lacks_rope"
    code = re.sub(r"//.*", "", (ROOT / "model/layer.c").read_text())
    assert "linear_backward" in code and not re.findall(names, code, re.IGNORECASE)


# ---- What each kind costs ----


def with_layers(folder, types, window):
    edits = {"layer_types": types, "num_hidden_layers": len(types), "sliding_window": window}
    return write_family(folder, "ministral", **edits)


def test_a_plan_equals_a_count_over_the_layers(tmp_path):
    length, ring, reach, types = 512, 4, 33, [SLIDES, FULL, SLIDES, SLIDES]
    flags = f"--init {with_layers(tmp_path / 'model', types, reach)} --seq-len {length}"
    found = json.loads(train(f"{flags} --plan {ring} --layout contiguous --json").stdout)
    rows, pairs = length // ring, [0] * ring
    for kind, query in product(types, range(length)):
        pairs[query // rows] += min(query + 1, reach if kind == SLIDES else length)
    assert found["pairs"] == pytest.approx([n / len(types) for n in pairs], abs=0.5)  # the mean

    layer = 2 * 32 * 128 + 2 * 32 * 64 + 3 * 32 * 48 + 2 * 32  # Q and O, K and V, FFN, norms
    weights = len(types) * layer + 128 * 32 + 32
    assert found["flops"] == pytest.approx(6 * weights * length + 14 * 128 * sum(pairs), rel=1e-9)
    hops, hop = 1 + 3 + 1 + 1, rows * 2 * 2 * 32 * 4  # KV heads, K and V, head size, bytes
    assert found["bytes_sent"] == [hops * hop / len(types)] * ring


@pytest.mark.parametrize(
    "types, window, layout",
    [
        ([SLIDES, SLIDES], 128, "contiguous"),
        ([SLIDES, SLIDES], 129, "zigzag"),
        ([SLIDES, FULL], 128, "zigzag"),
        ([FULL, FULL], 128, "zigzag"),
    ],
)
def test_the_default_layout(tmp_path, types, window, layout):
    plan = train(
        f"--init {with_layers(tmp_path / 'm', types, window)} --plan 4 --seq-len 1k"
    ).stdout
    assert f"in 4 shards, {layout}" in plan


def test_a_window_layer_takes_only_the_hops_that_it_reaches(tmp_path):
    flags = f"--init {with_layers(tmp_path / 'model', [FULL, SLIDES], 30)} {QUICK} --seq-len 256"
    train(f"{flags} --layout contiguous --trace {tmp_path}/t.json", ranks=4)
    sent = re.findall(r'"pid":1,.*"bytes":(\d+)', (tmp_path / "t.json").read_text())
    hop = 64 * 2 * 2 * 32 * 4
    # Backward, the sums follow their keys one step behind, and a last hop takes them home.
    forward, backward = {FULL: [1, 1, 1], SLIDES: [1]}, {FULL: [1, 2, 2, 1, 1], SLIDES: [1, 1, 1]}
    want = forward[FULL] + forward[SLIDES] + backward[SLIDES] + backward[FULL]
    assert list(map(int, sent)) == [n * hop for n in want]


@pytest.mark.parametrize("steps", [0, 1], ids=["forward", "backward too"])
def test_a_step_with_only_empty_spans_launches_no_block(tmp_path, steps):
    """The first of two contiguous shards sees none of the other's keys, so it works as if alone."""

    def blocks(ranks):
        data = tmp_path / "one-window.txt"
        data.write_text(TEXT.read_text()[: 128 * ranks + 1])
        flags = "--layers 1 --dim 32 --heads 1 --head-dim 32 --ffn 32 --layout contiguous"
        flags += f" --seq-len {128 * ranks} --steps {steps} --{'' if steps else 'val-'}data {data}"
        output = train(flags, "emu", ranks, env={"EMU_BLOCKS": "1"}).stdout
        return sorted(map(int, re.findall(r"launched (\d+) blocks", output)))

    (alone,), (first, second) = blocks(1), blocks(2)
    assert 0 < alone == first < second
