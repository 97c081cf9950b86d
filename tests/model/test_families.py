"""Mistral, Qwen2 and Qwen3, sliding windows, and RoPE's scalings."""

import json
import re

import pytest
from curves import cases, edited, follows_the_curve
from harness import CUDA_SOURCE, REFERENCE, SMALL, read_log, refused, train

CASES = [name for name in cases() if name not in ("plain", "documents")]
SPLITS = {
    "one_rank": (1, ""),
    "ring": (3, "--recompute --layout contiguous"),
    "hybrid": (4, "--attention hybrid --ulysses-degree 2"),
}
QUICK = f"--data {REFERENCE}/text.txt --seq-len 96 --steps 1 --lr 1e-3 --no-shuffle"


def config_of(out):
    return json.loads((out / "latest/config.json").read_text())


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("name", CASES)
def test_curves(tmp_path, name, split):
    follows_the_curve(tmp_path, name, *SPLITS[split], "cpu")


@pytest.mark.parametrize("backend", CUDA_SOURCE)
@pytest.mark.parametrize(
    "name, ranks, flags",
    [
        ("mistral, linear:2", 3, "--layout contiguous"),
        ("qwen2, llama3:8", 2, "--attention ulysses"),
        ("qwen3, yarn:4", 2, "--recompute"),
    ],
)
def test_cuda_source(tmp_path, name, ranks, flags, backend):
    follows_the_curve(tmp_path, name, ranks, flags, backend)


@pytest.mark.parametrize("backend", ["cpu", *CUDA_SOURCE])
@pytest.mark.parametrize("model", ["mistral", "qwen2", "qwen3"])
def test_bitwise_gives_one_hash(tmp_path, model, backend):
    flags = f"--init {REFERENCE / model} {QUICK} --steps 2 --rope-scaling yarn:2 --doc-token 46"
    found = set()
    for ranks, more in [(1, ""), (2, "--recompute"), (4, "--attention hybrid")]:
        out = tmp_path / str(ranks)
        train(f"{flags} --bitwise 4 --layout contiguous {more} --out {out}", backend, ranks)
        curve = tuple((step["loss"], step["grad_norm"]) for step in read_log(out))
        found.add((curve, (out / "latest/model.safetensors").read_bytes()))
    assert len(found) == 1


# ---- Configs ----


def loss_of(model, out, flags=""):
    train(f"--init {model} {QUICK} --out {out} {flags}")
    return read_log(out)[0]["loss"]


@pytest.mark.parametrize(
    "model, edits",
    [
        ("llama", {"architectures": ["FSDPLLaMAForCausalLM"], "rope_scaling": {}}),
        ("llama", {"architectures": ..., "auto_map": {"AutoModelForCausalLM": "own.Model"}}),
        ("llama", {"sliding_window": 8, "hidden_act": "swish"}),
        ("llama", {"model_type": "mistral", "sliding_window": None}),
        ("llama", {"model_type": "mistral"}),  # whose window is then 4096
        ("qwen2", {"sliding_window": 8, "max_window_layers": 0, "layer_types": ...}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": True, "layer_types": ...}),
        ("qwen2", {"attention_bias": True, "rope_scaling": {"type": "default", "own": 1}}),
    ],
)
def test_what_transformers_ignores_is_ignored(tmp_path, model, edits):
    changed = edited(REFERENCE / model, edits, tmp_path / "model")
    assert loss_of(changed, tmp_path / "a") == loss_of(REFERENCE / model, tmp_path / "b")
    assert "auto_map" not in config_of(tmp_path / "a")


@pytest.mark.parametrize(
    "model, edits, named",
    [
        ("mistral", {"sliding_window": 0}, "sliding_window is 0"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3", {"head_dim": ...}, "[128, 32], but its config calls for [512, 32]"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "full_attention"),
        ("qwen2", {"model_type": "llama"}, "proj.bias has no place"),
        ("mistral", {"model_type": "qwen3"}, "lacks the tensor model.layers.0.self_attn.q_norm"),
    ],
)
def test_what_would_be_computed_differently_is_refused(tmp_path, model, edits, named):
    assert named in refused(f"--init {edited(REFERENCE / model, edits, tmp_path / 'm')} {QUICK}")


@pytest.mark.parametrize(
    "kind, sizes, fields, parameters",
    [
        ("qwen2", (24, 896, 14, 2, 4864, 151936), {"tie_word_embeddings": True}, 494_032_768),
        ("qwen3", (28, 1024, 16, 8, 3072, 151936), {"tie_word_embeddings": True}, 596_049_920),
        ("mistral", (32, 4096, 32, 8, 14336, 32000), {"sliding_window": 4096}, 7_241_732_096),
        ("llama", (32, 4096, 32, 8, 14336, 128256), {"pretraining_tp": 1}, 8_030_261_248),
    ],
    ids=["Qwen2.5-0.5B", "Qwen3-0.6B", "Mistral-7B-v0.1", "Llama-3.1-8B"],
)
def test_published_shapes(tmp_path, kind, sizes, fields, parameters):
    keys = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads"
    config = dict(zip(f"{keys} intermediate_size vocab_size".split(), sizes, strict=True))
    config |= {"model_type": kind, "sliding_window": 32768, "use_sliding_window": False} | fields
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = train(f"--plan 8 --init {tmp_path} --seq-len 128k").stdout
    assert f" {parameters} parameters" in plan
    assert ("sliding window of 4096" in plan) == ("contiguous" in plan) == (kind == "mistral")


@pytest.mark.parametrize("model", ["mistral", "qwen2", "qwen3"])
def test_a_checkpoint_keeps_its_family_and_its_scaling(tmp_path, model):
    first = "--lr 0 --rope-scaling yarn:4 --steps 2 --resume"
    loss = loss_of(REFERENCE / model, tmp_path / "a", f"{first} --stop-after 1")
    source, saved = (
        json.loads((REFERENCE / model / "config.json").read_text()),
        config_of(tmp_path / "a"),
    )
    for key in ("model_type", "architectures", "sliding_window"):
        assert saved[key] == source[key]
    assert saved["max_position_embeddings"] == 4 * 64
    for n, flags in enumerate(["", "--rope-scaling yarn:4"]):  # neither scales a second time
        assert loss_of(tmp_path / "a/latest", tmp_path / str(n), flags) == loss
    plain = loss_of(REFERENCE / model, tmp_path / "plain")
    assert loss_of(tmp_path / "a/latest", tmp_path / "none", "--rope-scaling none") == plain != loss

    resume = f"--init {REFERENCE / model} {QUICK} {first} --out {tmp_path}/a"
    assert "--rope-scaling" in refused(f"{resume} --rope-scaling yarn:2")
    train(resume)
    assert config_of(tmp_path / "a") == saved


def test_a_later_stage_scales_from_the_first_context(tmp_path):
    loss_of(REFERENCE / "qwen2", tmp_path / "a", "--rope-scaling linear:2")
    loss_of(tmp_path / "a/latest", tmp_path / "b", "--rope-scaling LLaMA3:4")
    assert config_of(tmp_path / "a")["max_position_embeddings"] == 96
    assert config_of(tmp_path / "b")["rope_scaling"]["original_max_position_embeddings"] == 64
    train(f"{SMALL} {QUICK} --rope-scaling yarn:4 --out {tmp_path}/new")
    assert config_of(tmp_path / "new")["rope_scaling"]["original_max_position_embeddings"] == 24


@pytest.mark.parametrize(
    "value", ["yarn", "yarn:", "yarn:0.5", "yarn:2x", "yarn:nan", ":2", "lin:2", "none:2", "ntk:2"]
)
def test_a_bad_scaling(value):
    assert f"as in yarn:4; not '{value}'" in refused(f"--plan 1 --rope-scaling {value}")


@pytest.mark.parametrize("kind", ["yarn", "linear"])
def test_a_scaling_must_reach_the_sequence_length(tmp_path, kind):
    scaled = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    scaled["original_max_position_embeddings"] = 16  # the model reaches 128 tokens from these
    model = edited(REFERENCE / "llama", {"rope_scaling": scaled}, tmp_path / "model")
    flags = f"--init {model} {QUICK} --rope-scaling {kind}"
    line = refused(f"{flags}:2")
    assert "reaches only 32 tokens" in line and f"use {kind}:6," in line
    train(f"{flags}:6")
    train(f"{flags}:2 --rope-theta 1e6")
    train(f"--init {model} --val-data {REFERENCE}/text.txt --steps 0 --rope-scaling {kind}:2")


def test_unknown_keys_of_a_scaling_are_noted_and_kept(tmp_path):
    scaled = {"rope_type": "linear", "factor": 2, "finetuned": True}
    model = edited(REFERENCE / "llama", {"rope_scaling": scaled}, tmp_path / "model")
    assert '{"finetuned": true}' in train(f"--init {model} {QUICK} --out {tmp_path}/a").stdout
    assert config_of(tmp_path / "a")["rope_scaling"] == scaled


# ---- What a window costs ----


def plan(scratch, reach, flags):
    model = edited(REFERENCE / "mistral", {"sliding_window": reach}, scratch / f"window-{reach}")
    return json.loads(train(f"--init {model} --json {flags}").stdout)


def test_the_ring_takes_only_the_hops_that_the_window_reaches(tmp_path):
    hop = 1024 * 2 * 2 * 32 * 4  # rows, KV heads, K and V, head size, bytes
    for reach, hops in {1: 0, 512: 1, 1025: 1, 1026: 2, 9000: 7}.items():
        found = plan(tmp_path, reach, "--plan 8 --seq-len 8k --layout contiguous")
        assert found["bytes_sent"] == [hops * hop] * 8


def test_a_run_sends_what_its_plan_says(tmp_path):
    flags = f"--init {REFERENCE}/mistral {QUICK} --seq-len 256"  # so contiguous, by default
    train(f"{flags} --trace {tmp_path}/t.json", ranks=4)
    planned = json.loads(train(f"{flags} --plan 4 --json").stdout)["bytes_sent"][0]
    sent = re.findall(r'"pid":1,.*"bytes":(\d+)', (tmp_path / "t.json").read_text())
    # In each of two layers: K/V forward; and backward K/V, their sums, and those home.
    assert list(map(int, sent)) == [planned] * 8 and planned == 64 * 2 * 2 * 32 * 4


@pytest.mark.parametrize("reach, ring, chunk", [(1, 3, 5), (7, 4, 32), (33, 3, 8), (90, 2, 50)])
def test_pairs_equal_a_count_of_the_mask(tmp_path, reach, ring, chunk):
    text, order = (REFERENCE / "text.txt").read_text(), [*range(ring), *reversed(range(ring))]
    pairs = [0] * ring
    for query in range(400):
        start = max(text.rfind(".", 0, query + 1), 0)
        pairs[order[query // chunk % len(order)]] += min(query - start + 1, reach)
    flags = (
        f"--plan {ring} --chunk {chunk} --seq-len 400 --data {REFERENCE}/text.txt --doc-token 46"
    )
    assert plan(tmp_path, reach, flags)["pairs"] == pairs
