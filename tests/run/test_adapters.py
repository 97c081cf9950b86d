"""The flags for adapters, their checkpoints, their bases, and the adapters that PEFT writes."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from bytewise import write_bytewise
from chats import QWEN_TOKENS, STYLES, chat
from folders import curve, names, snapshot, steps_in
from harness import BUILD, ENV, REFERENCE, ROOT, read_log, refused, script, train, write_text
from lora import (
    BRIEF,
    DAMAGE,
    MATRICES,
    OTHER_MATHS,
    PREFIX,
    SETTINGS,
    WEIGHTS,
    make_halves,
    merged,
    val_loss,
    write_adapter,
    write_almost_the_base,
)
from models import CONFIG, EMBEDDING, HEAD, NORM, make_tensors, write_model
from safetensors.numpy import load_file

END, OPEN, CLOSE = QWEN_TOKENS  # 256, 257 and 258
DATA = f"--data text.txt {BRIEF} --lr 1e-2"
TUNE = f"--init base {DATA} --lora 8"
EVALUATE = f"--val-data val.txt {BRIEF} --steps 0"
MUST_EXPORT = "must be exported"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_text("text.txt", 2000)
    write_text("val.txt", 100, seed=1)
    write_model(Path("base"))


def settings(folder="run/latest"):
    return json.loads(Path(folder, SETTINGS).read_text())


def saved(folder="run/latest"):
    return {k.removeprefix(PREFIX): x for k, x in load_file(Path(folder, WEIGHTS)).items()}


def banner(done):
    (line,) = (line for line in done.stdout.splitlines() if line.startswith("adapters "))
    return line


def loss(model, flags=""):
    shutil.rmtree("evaluation", ignore_errors=True)
    return val_loss(model, "val.txt", "evaluation", flags)


# ---- The checkpoint ----


def test_a_checkpoint_is_a_peft_folder_with_no_frozen_weight():
    before = snapshot(Path("base"))
    Path("link").symlink_to("base")
    done = train(f"{TUNE} --init link --steps 2 --val-data val.txt --out run")
    files = set(names(Path("run/latest")))
    assert {SETTINGS, WEIGHTS, "adamw.mean", "adamw.variance"} <= files
    assert not {"config.json", "model.safetensors"} & files
    wanted = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 8, "lora_alpha": 32}
    wanted |= {"lora_dropout": 0, "base_model_name_or_path": str(Path("base").resolve())}
    assert wanted.items() <= settings().items() and not settings().get("modules_to_save")
    assert sorted(settings()["target_modules"]) == sorted(MATRICES)
    for name in (WEIGHTS, "adamw.mean", "adamw.variance"):
        found = {k: (x.shape, x.dtype) for k, x in load_file(f"run/latest/{name}").items()}
        assert found == {k: (x.shape, x.dtype) for k, x in make_halves().items()}
    assert MUST_EXPORT not in done.stdout and snapshot(Path("base")) == before

    # The scale is in neither half.
    write_model(Path("sum"), tensors=merged(make_tensors(), load_file(f"run/latest/{WEIGHTS}"), 4))
    assert loss("run/latest") == read_log("run")[-1]["val_loss"]
    assert loss("sum") == pytest.approx(read_log("run")[-1]["val_loss"], abs=2e-5)


@pytest.mark.parametrize("model, tied", [("qwen2", True), ("qwen3", False)])
def test_embeddings_come_with_every_norm_and_no_bias(model, tied):
    train(f"{TUNE} --init {REFERENCE / model} --lora-embeddings yes --steps 1 --out run")
    whole = {name: x for name, x in saved().items() if ".lora_" not in name}
    norms = ["input_layernorm", "post_attention_layernorm"]
    norms += [] if tied else ["self_attn.q_norm", "self_attn.k_norm"]
    in_layers = {f"model.layers.{n}.{norm}.weight" for n in range(2) for norm in norms}
    assert whole.keys() == {EMBEDDING, HEAD, NORM, *in_layers}
    assert set(settings()["modules_to_save"]) == {name.split(".")[-2] for name in whole}
    assert settings().get("ensure_weight_tying", False) == tied
    assert np.array_equal(whole[HEAD], whole[EMBEDDING]) == tied


def test_a_stored_checkpoint_resumes():
    """Never write this fixture again: every later version must resume it. Its base is
    checkpoint-v1, which lay elsewhere when the run began."""
    old = ROOT / "tests/fixtures/checkpoint-v1"
    shutil.copytree(ROOT / "tests/fixtures/adapter-v1", "run")
    shutil.copytree(old / "step-4", "moved")  # it gets a keep file
    expected = read_log("run")  # of an unbroken run, so it goes on past the checkpoint
    train(f"--out run --resume --base moved --data {old}/text.txt")
    assert read_log("run")[:3] == expected[:3] and steps_in(Path("run")) == [3, 6]
    for key in ("loss", "grad_norm", "lr"):
        assert [r[key] for r in read_log("run")] == pytest.approx([r[key] for r in expected], 1e-5)


# ---- Flags ----


@pytest.mark.parametrize(
    "flags, words",
    [
        ("--lora 8", ["--lora", "--init"]),
        ("--base base", ["--base", "--init"]),
        ("--init base --lora 0", ["--lora"]),
        ("--init base --lora 8 --lora-alpha 0", ["--lora-alpha"]),
        ("--init base --lora 8 --lora-embeddings maybe", ["yes|no"]),
        ("--init base --lora-alpha 8", ["--lora-alpha", "--lora RANK"]),
        ("--init base --lora-embeddings no", ["--lora-embeddings", "--lora RANK"]),
        ("--init base --lora 8 --base base", ["--base", "adapter"]),
        ("--init adapter --lora 16", ["--lora 16", "rank 8"]),
        ("--init adapter --lora-alpha 32", ["--lora-alpha 32", "16"]),
        ("--init adapter --base nowhere", ["--base nowhere"]),
    ],
)
def test_flags_that_lack_a_partner_or_contradict_the_adapter(flags, words):
    write_adapter("adapter", "base")
    line = refused(f"{DATA} --steps 1 --out run {flags}")
    assert all(word in line for word in words) and not Path("run").exists()


def test_cuda_needs_a_rank_that_is_a_multiple_of_8():
    assert "multiple of 8" in refused(f"{TUNE} --lora 12", "emu")
    write_adapter("adapter", "base", make_halves(rank=4), r=4)
    assert "multiple of 8" in refused(f"--init adapter {EVALUATE}", "emu")


def test_a_resume_refuses_other_adapters():
    train(f"{TUNE} --steps 4 --stop-after 1 --out run")
    before = snapshot(Path("run/step-1"))
    for flag in ("--lora 16", "--lora-alpha 8", "--lora-embeddings yes"):
        assert flag.split()[0] in refused(f"--out run --resume {flag}")
    assert snapshot(Path("run/step-1")) == before


# ---- When the embeddings train ----


@pytest.mark.parametrize("flag", ["--rope-theta 50000", "--rope-scaling yarn:4"])
def test_changed_rope_trains_the_embeddings_and_must_be_exported(flag):
    train(f"{TUNE} {flag} --steps 2 --stop-after 1 --val-data val.txt --out run")
    done = train("--out run --resume")
    assert MUST_EXPORT in "".join(done.stdout.splitlines()[-3:]) and NORM in saved()
    assert loss("run/latest") == read_log("run")[-1]["val_loss"]  # with the RoPE that was trained


def test_no_overrules_changed_rope_and_a_resume_keeps_that():
    flags = f"{TUNE} --rope-theta 50000 --steps 2 --stop-after 1"
    assert "RoPE" in banner(train(flags + " --out usual"))
    train(f"{flags} --lora-embeddings no --out run")
    assert MUST_EXPORT in train("--out run --resume").stdout and NORM not in saved()


def test_an_adapter_that_holds_embeddings_goes_on_training_them():
    train(f"{TUNE} --lora-embeddings yes --steps 1 --out first")
    flags = f"--init first/latest {DATA} --steps 1 --out run"
    assert "--lora-embeddings no" in refused(f"{flags} --lora-embeddings no")
    assert "holds" in banner(train(flags))
    assert not np.array_equal(saved()[NORM], saved("first/latest")[NORM])


def chat_run(run, specials=QWEN_TOKENS, rows=259, end=CLOSE, zero_row=None):
    """Writes a model, and conversations whose answers end with CLOSE. Returns flags to train."""
    config = CONFIG | {"vocab_size": rows, "eos_token_id": 256 + specials.index(end)}
    tensors = make_tensors(config)
    if zero_row:
        tensors[EMBEDDING][zero_row] = 0
    write_bytewise(write_model(Path("model"), config, tensors), specials, False, eos_token=end)
    write_bytewise("chat", QWEN_TOKENS, False, eos_token=CLOSE, chat_template=STYLES["qwen2"][0])
    Path("a.jsonl").write_text(f"{json.dumps(chat('who passes keys?', 'the ring'))}\n" * 8)
    run("a.jsonl --tokenizer chat --val-fraction 0 --pack 128")
    return "--init model --data out/train --seq-len 128 --threads 1 --lora 8 --steps 1 --lr 1e-30"


def test_a_chat_model_needs_no_embeddings(run):
    assert "frozen" in banner(train(f"{chat_run(run)} --out run")) and EMBEDDING not in saved()
    assert Path("run/latest/tokenizer.json").exists()


@pytest.mark.parametrize(
    "model, why",
    [
        ({"specials": [END], "end": END, "rows": 264}, "new tokens"),
        ({"zero_row": 257}, "reset"),
        ({"end": END}, "EOS"),
    ],
    ids=["spare rows", "a reset row", "another end"],
)
def test_the_data_may_need_embeddings(run, model, why):
    flags = chat_run(run, **model)
    done = train(f"{flags} --out run")
    assert why in banner(done) and MUST_EXPORT not in done.stdout
    assert np.abs(saved()[EMBEDDING][257]).max() > 1e-3
    done = train(f"{flags} --lora-embeddings no --out frozen")
    assert EMBEDDING not in saved("frozen/latest") and "mean row" not in done.stdout


def test_a_vocabulary_grows_only_with_embeddings(run):
    flags = chat_run(run, [END], 257, END) + " --out run"
    assert "--lora-embeddings yes" in refused(f"{flags} --lora-embeddings no")
    assert MUST_EXPORT in train(flags).stdout and len(saved()[EMBEDDING]) == 259


# ---- The base ----


def test_a_base_that_moves_or_is_another_base():
    train(f"{TUNE} --steps 3 --out unbroken")
    train(f"{TUNE} --steps 3 --stop-after 1 --out run")
    Path("base").rename("moved")
    before, starts = snapshot(Path("run/step-1")), ["--out run --resume"]
    starts += [f"--init run/latest {EVALUATE}"]
    for flags in starts:
        assert "--base" in refused(flags)
    write_almost_the_base("base")
    for flags in starts:
        assert "another model" in refused(flags)
    assert "another model" in refused("--out run --resume --base base", ranks=2)
    assert snapshot(Path("run/step-1")) == before

    train("--out run --resume --base moved --stop-after 2")
    train("--out run --resume")  # it remembers
    assert curve("run") == curve("unbroken")
    assert settings()["base_model_name_or_path"] == str(Path("moved").resolve())


def test_the_same_tensors_in_other_files_are_the_same_base():
    train(f"{TUNE} --steps 1 --val-data val.txt --out run")
    write_model(Path("parts"), dtype="BF16", shards=3)
    assert loss("run/latest", "--base parts") == read_log("run")[-1]["val_loss"]


def test_a_base_in_a_run_that_moves_on_is_kept():
    train(f"--init base {DATA} --steps 4 --save-every 1 --keep 1 --stop-after 1 --out whole")
    flags = f"{TUNE} --init whole/latest --steps 2"
    train(f"{flags} --out unbroken")
    train(f"{flags} --stop-after 1 --out run")
    assert settings()["base_model_name_or_path"] == str(Path("whole/step-1").resolve())
    train("--out whole --resume")
    assert steps_in(Path("whole")) == [1, 4] and Path("whole/step-1/keep").exists()
    train(f"{flags} --out run --resume")  # the same command, though its --init now means step 4
    assert curve("run") == curve("unbroken")


def test_a_run_from_an_adapter_has_its_base_and_never_reads_it_again():
    write_adapter("adapter", "base", make_halves(["q_proj", "v_proj"], 4), r=4, use_rslora=True)
    flags = f"--init adapter {DATA} --lora 4 --steps 2"
    train(f"{flags} --out unbroken")
    train(f"{flags} --stop-after 1 --out run")
    shutil.rmtree("adapter")
    train(f"{flags} --out run --resume")
    assert curve("run") == curve("unbroken") and not settings().get("use_rslora")
    wanted = {"r": 4, "lora_alpha": 32, "target_modules": ["q_proj", "v_proj"]}
    wanted["base_model_name_or_path"] = str(Path("base").resolve())
    assert wanted.items() <= settings().items()


def test_a_name_on_the_hub_gets_the_command_to_fetch_it():
    write_adapter("adapter", "someone/some-model")
    line = refused(f"--init adapter {EVALUATE}")
    assert "hf download someone/some-model" in line and "--base" in line


# ---- Adapters from elsewhere ----


@pytest.mark.parametrize(
    "folder, base, changes, scale",
    [
        ("adapter", "base", {}, 2),  # a relative name, from the working directory
        ("base", "someone/some-model", {}, 2),  # beside the weights
        ("adapter", "base", {"use_rslora": True}, 16 / 8**0.5),
        ("adapter", "base", {"r": ..., "lora_alpha": ..., "target_modules": ...}, 1),
        ("adapter", "base", {"init_lora_weights": "gaussian", "use_dora": False, "new": 1}, 2),
    ],
    ids=["relative", "beside the weights", "rslora", "defaults", "harmless settings"],
)
def test_an_adapter_gives_the_loss_of_the_merged_model(folder, base, changes, scale):
    halves = make_halves(["q_proj", "v_proj"] if "target_modules" in changes else MATRICES)
    write_adapter(folder, base, halves, **changes)
    write_model(Path("sum"), tensors=merged(make_tensors(), halves, scale))
    assert loss(folder) == pytest.approx(loss("sum"), abs=2e-5)


def test_dropout_gets_a_notice():
    write_adapter("adapter", "base", lora_dropout=0.1)
    said = train(f"--init adapter {DATA} --steps 1 --out run").stdout
    assert "lora_dropout" in said and settings()["lora_dropout"] == 0


@pytest.mark.parametrize("key, value", OTHER_MATHS, ids=str)
def test_other_maths_is_refused_by_name(key, value):
    write_adapter("adapter", "base", **{key: value})
    assert key in refused(f"--init adapter {EVALUATE}")


@pytest.mark.parametrize("damage, word", DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_adapter(damage, word):
    damage(write_adapter("adapter", "base"))
    assert word in refused(f"--init adapter {DATA} --steps 1 --out run")
    assert not list(Path().glob("run/step-*"))


def test_a_flipped_bit_in_a_checkpoint():
    train(f"{TUNE} --steps 2 --stop-after 1 --out run")
    data = bytearray(Path("run/latest", WEIGHTS).read_bytes())
    data[-4] ^= 1
    Path("run/latest", WEIGHTS).write_bytes(data)
    for flags in (f"--init run/latest {EVALUATE}", "--out run --resume"):
        assert WEIGHTS in refused(flags)
    assert Path("run/step-1", WEIGHTS).read_bytes() == data


# ---- Tools ----


def test_needle_reads_an_adapter_and_the_tokenizer_of_its_base():
    def losses(*model):
        argv = [sys.executable, ROOT / "scripts/needle", *model, "--text", "text.txt", "--out", "n"]
        script([*argv, "--lengths", 96, "--depths", 2, "--", BUILD / "cpu/train"], 0, env=ENV)
        return [cell["loss"] for cell in json.loads(Path("n/needle.json").read_text())]

    write_adapter("adapter", "someone/some-model")
    write_model(Path("sum"), tensors=merged(make_tensors(), make_halves(), 2))
    for folder in ("base", "sum"):
        write_bytewise(folder, shift=1)
    assert losses("adapter", "--base", "base") == pytest.approx(losses("sum"), abs=1e-4)


def test_compare_sees_adapters_that_differ_only_after_the_last_step():
    for out, decay in (("a", 0), ("b", 0.5)):
        train(f"{TUNE} --steps 1 --bitwise 1 --weight-decay {decay} --out {out}")
    shutil.copytree("a", "same", symlinks=True)
    compare = [sys.executable, ROOT / "scripts/compare", "a"]
    assert curve("a") == curve("b") and "identical" in script([*compare, "same"], 0)
    assert "weights" in script([*compare, "b"], 1)
