"""Hugging Face folders in (--init), and what a checkpoint carries over from them."""

import gzip
import json
import struct

import numpy as np
import pytest
from harness import read_log, refused, train
from models import CONFIG, EMBEDDING, HEAD, NORM, STILL, encode, frame, make_tensors, write_model
from safetensors import safe_open
from safetensors.numpy import load_file

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n"


def assert_holds(checkpoint, tensors):
    saved = load_file(checkpoint / "model.safetensors")
    assert saved.keys() == tensors.keys()
    for name, values in tensors.items():
        assert saved[name].dtype == np.float32
        assert np.array_equal(saved[name], values), name


@pytest.fixture
def pass_through(tmp_path, text):
    """Loads a model and saves it again. Returns the checkpoint."""

    def run(model, flags="", data=text, **options):
        out = tmp_path / f"{model.name}-out"
        train(f"--init {model} --data {data} --out {out} {STILL} {flags}", **options)
        return out / "step-1"

    return run


@pytest.fixture
def refusal(tmp_path, text):
    """The error line for a model that is refused, which leaves no folder behind."""

    def run(model, **options):
        out = tmp_path / "out"
        line = refused(f"--init {model} --data {text} --out {out} {STILL}", **options)
        assert str(model) in line
        assert not out.exists()
        return line

    return run


@pytest.mark.parametrize(
    "dtype, tied, shards, backend",
    [("F32", True, 1, "cpu"), ("BF16", False, 3, "cpu"), ("F16", True, 2, "emu")],
)
def test_weights_arrive_exactly(tmp_path, pass_through, dtype, tied, shards, backend):
    config = CONFIG | {"tie_word_embeddings": tied}
    tensors = make_tensors(config)
    model = write_model(tmp_path / "model", config, tensors, dtype, shards)
    checkpoint = pass_through(model, backend=backend)
    assert_holds(checkpoint, tensors)
    with safe_open(checkpoint / "model.safetensors", "np") as file:
        assert file.metadata() == {"format": "pt"}


def test_every_f16_value_in_a_tensor_of_several_pieces(tmp_path, pass_through):
    config = CONFIG | {"tie_word_embeddings": False, "vocab_size": 17001}
    tensors = make_tensors(config)
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    halves = halves[np.isfinite(halves)]
    tensors[EMBEDDING].reshape(-1)[-len(halves) :] = halves  # rows that text never reaches
    assert tensors[EMBEDDING].size - len(halves) < 1 << 20 < tensors[EMBEDDING].size
    assert_holds(pass_through(write_model(tmp_path / "model", config, tensors, "F16")), tensors)


def test_spare_tensors_that_change_nothing(tmp_path, pass_through):
    tensors = make_tensors()
    repeated = tensors | {HEAD: tensors[EMBEDDING]}
    repeated["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(16, np.float32)
    renamed = {HEAD if name == EMBEDDING else name: values for name, values in tensors.items()}
    for name, stored in {"repeated": repeated, "renamed": renamed}.items():
        assert_holds(pass_through(write_model(tmp_path / name, tensors=stored)), tensors)


def test_a_padding_token_gets_a_notice(tmp_path, text):
    model = write_model(tmp_path / "model", CONFIG | {"pad_token_id": 2})
    assert (
        "notice: token 2 is pad_token_id" in train(f"--init {model} --data {text} {STILL}").stdout
    )


def test_a_snapshot_of_the_hub_cache_is_carried_over(tmp_path, text, pass_through):
    extras = {"eos_token_id": [7, 8], "own_field": {"a": 0.1}, "max_position_embeddings": 4096}
    config = CONFIG | extras | {"torch_dtype": "bfloat16", "rope_scaling": LLAMA3}
    blobs = write_model(tmp_path / "blobs", config, dtype="BF16", shards=2)
    carried = ["tokenizer.json", "tokenizer_config.json", "generation_config.json", "merges.txt"]
    for name in [*carried, "README.md"]:
        (blobs / name).write_text("" if name == "merges.txt" else f"the text of {name}")
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    assert "prepare.py" in refused(f"--init {snapshot} --data {text} {STILL}")

    np.save(tmp_path / "tokens.npy", np.arange(259, dtype=np.uint16))
    checkpoint = pass_through(snapshot, "--rope-theta 5e5", tmp_path / "tokens.npy", ranks=2)
    assert_holds(checkpoint, make_tensors())
    saved = json.loads((checkpoint / "config.json").read_text())
    assert saved.items() >= (config | {"torch_dtype": "float32", "rope_theta": 5e5}).items()
    for name in carried:
        assert not (checkpoint / name).is_symlink()
        assert (checkpoint / name).read_bytes() == (blobs / name).read_bytes()
    assert not (checkpoint / "README.md").exists()


def test_configs_of_both_versions_mean_the_same(tmp_path, pass_through):
    def outcome(name, fields):
        config = CONFIG | fields | {"max_position_embeddings": 24}
        checkpoint = pass_through(write_model(tmp_path / name, config))
        saved = json.loads((checkpoint / "config.json").read_text())
        assert "rope_parameters" not in saved
        assert saved["max_position_embeddings"] == 32
        return read_log(checkpoint.parent)[0]["loss"], saved["rope_theta"], saved["rope_scaling"]

    losses = {outcome("defaults", {})[0]}
    linear = {"rope_type": "linear", "factor": 4.0}
    for n, (old, new) in enumerate(
        [(None, None), ({"type": "linear", "factor": 4}, linear), (LLAMA3, LLAMA3)]
    ):
        four = outcome(f"four-{n}", {"rope_theta": 500, "rope_scaling": old})
        parameters = (new or {"rope_type": "default"}) | {"rope_theta": 500.0}
        assert four == outcome(f"five-{n}", {"rope_parameters": parameters})
        assert four[1:] == (500, new)
        losses.add(four[0])
    assert len(losses) == 4


@pytest.mark.parametrize(
    "key, value, named",
    [
        ("model_type", "gemma", "gemma"),
        ("model_type", None, "llama"),
        ("architectures", ["LlamaForSequenceClassification"], "LlamaForSequenceClassification"),
        ("hidden_act", "gelu", "gelu"),
        ("attention_bias", True, "attention_bias"),
        ("mlp_bias", True, "mlp_bias"),
        ("attention_dropout", 0.1, "attention_dropout is 0.1,"),
        ("partial_rotary_factor", 0.5, "partial_rotary_factor"),
        ("quantization_config", {"bits": 4}, "quantization_config"),
        ("rope_scaling", {"type": "dynamic", "factor": 2}, "dynamic"),
        ("rope_parameters", {"rope_type": "longrope", "factor": 2}, "longrope"),
        ("rope_parameters", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("rope_scaling", {"rope_type": "linear"}, "factor is missing"),
        ("rope_scaling", LLAMA3 | {"high_freq_factor": 1}, "high_freq_factor"),
        ("rope_theta", -1, "rope_theta"),
        ("hidden_size", None, "hidden_size is missing"),
        ("hidden_size", "64", "hidden_size"),
        ("num_attention_heads", 0, "num_attention_heads"),
        ("vocab_size", 2**32 + 259, "vocab_size"),
        ("vocab_size", 2**64, "too big"),
        ("head_dim", 2**20, "head_dim"),
        ("tie_word_embeddings", "no", "tie_word_embeddings"),
        ("tie_word_embeddings", False, f"lacks the tensor {HEAD}"),
        ("num_hidden_layers", 3, "lacks the tensor model.layers.2."),
        ("num_hidden_layers", 1, "model.layers.1.input_layernorm.weight has no place"),
        ("vocab_size", 260, "shape [259, 64], but its config calls for [260, 64]"),
    ],
)
def test_a_config_that_would_compute_differently(tmp_path, refusal, key, value, named):
    assert named in refusal(write_model(tmp_path / "model", CONFIG | {key: value}))


def with_norm(**fields):
    return encode(make_tensors(), edit=lambda header: header[NORM].update(fields))


def with_tensor(name, values):
    return encode(make_tensors() | {name: values.astype(np.float32)})


WHOLE = encode(make_tensors())
BAD_WEIGHTS = {
    "empty": b"",
    "the file is cut short": WHOLE[:-1],
    "1 bytes follow": WHOLE + b"\0",
    "claims 18446744073709551615 bytes": b"\xff" * 8 + WHOLE[8:],
    "bad JSON": struct.pack("<Q", 100) + WHOLE[8:],
    "depth": frame(b'{"a":' + b"[" * 100000),
    "not an object": frame(b"[]"),
    "gzip": gzip.compress(WHOLE),
    "Git LFS": LFS_POINTER,
    "Parquet": b"PAR1" + bytes(range(0x15, 99)) + b"PAR1",
    '"I8"': with_norm(dtype="I8"),
    "overflows": with_norm(shape=[2**32, 2**32]),
    "shape [-64]": with_norm(shape=[-64]),
    "shape [64, 1, 1]": with_norm(shape=[64, 1, 1]),
    "shape [1, 64], but": with_norm(shape=[1, 64]),
    "data_offsets [0, 4]": with_norm(data_offsets=[0, 4]),
    "data_offsets [-256, 0]": with_norm(data_offsets=[-256, 0]),
    "overlaps": with_norm(data_offsets=[0, 256]),
    "ends at byte 9223372036854775807": with_norm(data_offsets=[2**63 - 257, 2**63 - 1]),
    "q_proj.bias has no place": with_tensor("model.layers.0.self_attn.q_proj.bias", np.ones(64)),
    "two?lines has no place": with_tensor("two\nlines", np.ones(1)),
    "set tie_word_embeddings to false": with_tensor(HEAD, np.ones((259, 64))),
}


@pytest.mark.parametrize("named", BAD_WEIGHTS)
def test_weights_that_lie(tmp_path_factory, refusal, named):
    model = write_model(tmp_path_factory.mktemp("lie") / "model")
    (model / "model.safetensors").write_bytes(BAD_WEIGHTS[named])
    assert named in refusal(model).replace(str(model), "")


INDEX = "model.safetensors.index.json"


@pytest.mark.parametrize(
    "file, content, named",
    [
        ("config.json", None, "No such file"),
        ("config.json", LFS_POINTER, "Git LFS"),
        ("config.json", b'{"a":' * 5000, "depth"),
        ("generation_config.json", LFS_POINTER, "Git LFS"),
        ("part-1.safetensors", None, "No such file"),
        (INDEX, None, "save_pretrained"),
        (INDEX, b"{}", "weight_map"),
        (INDEX, b'{"weight_map": {"a": "../a"}}', "no file of this folder"),
    ],
    ids=range(8),
)
def test_a_broken_folder(tmp_path, refusal, file, content, named):
    model = write_model(tmp_path / "model", shards=2)
    if content is None:
        (model / file).unlink()
    else:
        (model / file).write_bytes(content)
    line = refusal(model)
    assert file in line and named in line


def test_a_tensor_in_two_shards(tmp_path, refusal):
    model = write_model(tmp_path / "model", shards=2)
    (model / "part-1.safetensors").write_bytes(WHOLE)
    assert "is there twice" in refusal(model)


def test_init_that_is_no_model(tmp_path, refusal):
    assert "hf download" in refusal(tmp_path / "Publisher/Model", ranks=2)
    (tmp_path / "run/latest").mkdir(parents=True)
    assert f"--init {tmp_path}/run/latest" in refusal(tmp_path / "run")


def test_a_late_refusal_reaches_all_ranks_and_blocks_nothing(tmp_path, text):
    model = write_model(tmp_path / "model")
    (model / "model.safetensors").write_bytes(with_tensor(NORM, np.full(64, np.nan)))
    flags = f"--init {model} --data {text} --out {tmp_path}/out {STILL}"
    assert f"nan at element 0 of the tensor {NORM}" in refused(flags, ranks=3)
    (model / "model.safetensors").write_bytes(WHOLE)
    train(flags)


def test_a_resume_knows_its_model_by_content(tmp_path, text):
    first = write_model(tmp_path / "first")
    (first / "generation_config.json").write_text("{}")
    flags = f"--data {text} --out {tmp_path}/out {STILL} --steps 2 --resume"
    train(f"--init {first} {flags} --stop-after 1")
    other = write_model(tmp_path / "other", tensors=make_tensors(seed=1))
    assert "weights of --init" in refused(f"--init {other} {flags}")
    edited = write_model(tmp_path / "edited", CONFIG | {"rms_norm_eps": 1e-5})
    assert "rms_norm_eps" in refused(f"--init {edited} {flags}")
    train(f"--init {first.rename(tmp_path / 'moved')} {flags}")
    assert (tmp_path / "out/step-2/generation_config.json").exists()
