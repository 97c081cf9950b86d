"""What a run takes from the model of --init: its weights, its RoPE, and its seed."""

import json
import struct

import numpy as np
import pytest
from harness import read_log, refused, train
from models import CONFIG, EMBEDDING, HEAD, STILL, encode, frame, make_tensors, write_model
from safetensors.numpy import load_file

LINEAR = {"rope_type": "linear", "factor": 4.0}
ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {ORIGINAL: 8}


@pytest.fixture
def start(tmp_path, text, monkeypatch):
    """Writes a model whose config has some more fields, and returns the flags that train it."""
    monkeypatch.chdir(tmp_path)

    def start(name="model", **fields):
        write_model(tmp_path / name, CONFIG | fields)
        return f"--init {name} --data {text} {STILL}"

    return start


def load(path):
    return json.loads(path.read_text())


# ---- The weights ----


def test_a_config_that_names_other_weights_is_refused(start, tmp_path):
    flags = start(transformers_weights="tuned.safetensors")
    (tmp_path / "model/tuned.safetensors").write_bytes(encode(make_tensors(seed=1)))
    for command in (flags, f"{flags.replace('--data', '--val-data')} --steps 0"):
        line = refused(command)
        assert "transformers_weights" in line and "tuned.safetensors" in line


def test_a_resume_is_not_refused_for_the_weights_that_the_config_names(start, tmp_path):
    flags = start(transformers_weights="model.safetensors") + " --steps 2 --out run --resume"
    train(f"{flags} --stop-after 1")
    changed = CONFIG | {"transformers_weights": "tuned.safetensors"}
    (tmp_path / "model/config.json").write_text(json.dumps(changed))
    assert "resuming from step 1" in train(flags).stdout


def test_a_whole_number_may_be_written_as_a_float(start, tmp_path):
    def sizes(kind):
        whole = {key: kind(value) for key, value in CONFIG.items() if type(value) is int}
        whole |= {"max_position_embeddings": kind(4096), "sliding_window": kind(8)}
        return whole | {"model_type": "mistral", "rope_scaling": LLAMA3 | {ORIGINAL: kind(8)}}

    for kind in (int, float):
        train(f"{start(kind.__name__, **sizes(kind))} --out {kind.__name__}-run")
    plain, floats = (tmp_path / f"{name}-run" for name in ("int", "float"))
    assert read_log(plain)[0]["loss"] == read_log(floats)[0]["loss"]
    assert load(floats / "latest/config.json") == load(plain / "latest/config.json")
    assert load(floats / "latest/config.json")["max_position_embeddings"] == 4096
    assert "hidden_size is 64.5" in refused(start(hidden_size=64.5))


@pytest.mark.parametrize("dtype", ["BF16", "F16"])
def test_a_tied_head_in_another_dtype_is_no_difference(start, tmp_path, dtype):
    tensors = make_tensors()
    embedding = np.random.default_rng(0).normal(0, 0.02, (259, 64)).astype(np.float32)
    tensors[EMBEDDING] = embedding  # which neither of those types holds exactly
    flags, whole = start(), encode(tensors)
    (length,) = struct.unpack_from("<Q", whole)
    header, data = json.loads(whole[8 : 8 + length]), whole[8 + length :]

    def store_head(values):
        in_bf16 = ((values.view(np.uint32) + 0x8000) >> 16).astype(np.uint16)
        raw = (in_bf16 if dtype == "BF16" else values.astype(np.float16)).tobytes()
        offsets = [len(data), len(data) + len(raw)]
        header[HEAD] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
        content = frame(json.dumps(header).encode(), data + raw)
        (tmp_path / "model/model.safetensors").write_bytes(content)

    store_head(embedding)
    train(f"{flags} --out run")
    after = load_file(tmp_path / "run/latest/model.safetensors")
    assert HEAD not in after and np.array_equal(after[EMBEDDING], embedding)
    store_head(embedding * np.float32(1.05))
    assert HEAD in refused(flags)


# ---- RoPE ----


@pytest.mark.parametrize("stated, original", [({}, 16), ({ORIGINAL: 32}, 32)])
def test_a_linear_factor_counts_from_the_original_context(start, tmp_path, stated, original):
    flags = start(max_position_embeddings=64, rope_scaling=LINEAR | stated) + " --seq-len 256"
    line = refused(f"{flags} --rope-scaling linear:4")
    assert f"original {original};" in line and f"use linear:{256 // original}," in line
    done = train(f"{flags} --rope-scaling linear:{256 // original} --out run")
    config = load(tmp_path / "run/latest/config.json")
    assert config["rope_scaling"]["factor"] == 256 // original and "notice" not in done.stdout


def test_a_smaller_llama3_factor_is_refused_only_for_training_past_the_context(start):
    flags = start(max_position_embeddings=64, rope_scaling=LLAMA3) + " --rope-scaling llama3:2"
    line = refused(f"{flags} --seq-len 128")
    advice = line.rpartition(" use ")[2]
    assert "llama3:2" in line and float(advice.removeprefix("llama3:")) > 8
    assert "notice" not in train(f"{flags} --seq-len 128 --rope-scaling {advice}").stdout
    train(f"{flags} --seq-len 64")
    train(f"{flags.replace('--data', '--val-data')} --seq-len 128 --steps 0")


@pytest.mark.parametrize(
    "more, noted",
    [
        ("--seq-len 65", True),
        ("--seq-len 64", False),
        ("--seq-len 128 --rope-theta 1e6", False),
        ("--seq-len 128 --rope-scaling yarn:2", False),
    ],
)
def test_training_past_the_context_with_the_same_rope_gets_a_notice(start, more, noted):
    console = train(f"{start(max_position_embeddings=64)} {more}").stdout
    said = "".join(line for line in console.splitlines() if line.startswith("notice:"))
    assert ("--rope-scaling" in said and "--rope-theta" in said) if noted else not said


# ---- The seed ----


def test_each_stage_takes_the_next_seed(start, tmp_path):
    flags = f"{start()} --lr 0 --steps 3"  # so equal losses mean equal windows

    def stage(name, more, ranks=1):
        train(f"{flags} {more} --out {name}", ranks=ranks)
        losses = [line["loss"] for line in read_log(tmp_path / name)]
        return load(tmp_path / name / "run.json")["seed"], pytest.approx(losses, abs=1e-5)

    seed, first = stage("first", "")
    following, second = stage("second", "--init first/latest", ranks=2)
    assert (seed, following) == (0, 1) and first.expected != second
    assert stage("given", "--init second/latest --seed 0") == (0, first.expected)
    assert stage("like-second", "--seed 1") == (1, second.expected)
    assert stage("third", "--init second/latest --stop-after 1")[0] == 2
    (tmp_path / "second").rename(tmp_path / "gone")
    assert stage("third", "--init second/latest --resume")[0] == 2
