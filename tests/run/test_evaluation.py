"""The forward pass alone: loss by position, --steps 0 and --sample; and the log's clock."""

import json
import random
import re
import shutil
import time

import numpy as np
import pytest
from curves import BF16
from harness import CUDA_SOURCE, SMALL, read_log, refused, train
from masks import EXPECTED, LLAMA, TEXT, text_ids, write_masked

# ---- Loss by position ----


def follows_transformers(scratch, name, ranks=1, flags="", backend="cpu"):
    """Returns the log's line and the console."""
    want, out = EXPECTED[f"evaluate {name}"], scratch / f"run-{ranks}"
    data = write_masked(scratch / "masked.npy") if want["masked"] else TEXT
    flags += f" --init {LLAMA} --steps 0 --val-data {data} --out {out} {want['flags']}"
    if want["masked"]:  # only four of the reference's seven windows have targets
        flags += " --val-windows 4"
    console = train(flags, backend, ranks).stdout
    [line] = read_log(out)
    assert line["val_targets_by_position"] == want["counts"]
    if backend == "cpu":
        assert line["val_loss_by_position"] == pytest.approx(want["means"], abs=5e-5)
    assert line["val_loss"] == pytest.approx(
        want["val_loss"], abs=2e-5 if backend == "cpu" else BF16[0], rel=0
    )
    return line, console


@pytest.mark.parametrize(
    "name, ranks, flags",
    [
        ("plain", 1, ""),
        ("plain", 5, "--layout striped"),
        ("documents", 4, ""),
        ("documents", 2, "--attention ulysses"),
        ("documents", 3, "--dp 3"),
        ("short", 6, "--attention hybrid"),
        ("short", 6, "--dp 6 --fsdp all"),  # more groups than windows
        ("masked", 4, "--dp 2 --fsdp all --layout contiguous"),
    ],
)
def test_loss_by_position(tmp_path, name, ranks, flags):
    follows_transformers(tmp_path, name, ranks, flags)


@pytest.mark.parametrize("backend", CUDA_SOURCE)
def test_cuda_source(tmp_path, backend):
    line, _ = follows_transformers(tmp_path, "masked", 2, "", backend)
    want = EXPECTED["evaluate masked"]
    assert [x is None for x in line["val_loss_by_position"]] == [n == 0 for n in want["counts"]]
    mean = np.average([x or 0 for x in line["val_loss_by_position"]], weights=want["counts"])
    assert mean == pytest.approx(line["val_loss"], abs=2e-5)


def test_the_same_bits_on_any_split(tmp_path):
    one, four = (follows_transformers(tmp_path, "masked", n, "--bitwise 4")[0] for n in (1, 4))
    assert one | {"time": 0} == four | {"time": 0}


def test_the_console_joins_the_bins_into_quarters(tmp_path):
    _, console = follows_transformers(tmp_path, "plain")
    want = EXPECTED["evaluate plain"]
    means, counts = (np.reshape(want[key], (4, 16)) for key in ("means", "counts"))
    shown = re.findall(r"\| (\d+-\d+): ([\d.]+)", console)
    assert [span for span, _ in shown] == ["0-23", "24-47", "48-71", "72-95"]
    quarters = np.average(means, axis=1, weights=counts)
    assert [float(loss) for _, loss in shown] == pytest.approx(quarters, abs=1e-4)


# ---- --steps 0 ----


def test_no_steps_log_one_line_and_save_nothing(tmp_path):
    line, _ = follows_transformers(tmp_path, "short")
    by_position = {"val_loss_by_position", "val_targets_by_position"}
    assert set(line) == {"step", "tokens", "time", "val_loss", "val_sets"} | by_position
    assert (line["step"], line["tokens"]) == (0, 0)
    assert {path.name for path in (tmp_path / "run-1").glob("[!.]*")} == {"log.jsonl", "run.json"}


def test_no_steps_give_the_validation_of_training(tmp_path, text):
    flags = f"--seq-len 100 --val-data {TEXT} --doc-token 46"
    train(f"{SMALL} {flags} --data {text} --steps 3 --val-every 2 --out {tmp_path}/a")
    train(f"{flags} --init {tmp_path}/a/latest --steps 0 --out {tmp_path}/b")
    log, [alone] = read_log(tmp_path / "a"), read_log(tmp_path / "b")
    assert ["val_loss_by_position" in line for line in log] == [False, True, True]
    for key in ("val_loss", "val_loss_by_position"):
        assert alone[key] == pytest.approx(log[-1][key], abs=2e-5)


def test_no_steps_leave_a_trained_run_alone(tmp_path, text):
    flags = f"{SMALL} --seq-len 32 --data {text} --val-data {TEXT} --out {tmp_path}"
    train(f"{flags} --steps 2")
    log = read_log(tmp_path)
    refused(f"{flags} --steps 0")
    assert f"--init {tmp_path}/latest" in refused(f"{flags} --steps 0 --resume")
    assert read_log(tmp_path) == log


def test_no_steps_need_something_to_do():
    assert "--val-data" in refused(f"--init {LLAMA} --steps 0")


def test_the_plan_keeps_only_weights_for_a_layer():
    def memory(flags):
        plan = train(f"--plan 1 --json --model 135m --seq-len 8k {flags}").stdout
        return json.loads(plan)["memory_bytes"][0]

    layer = 576 * (2 + 64 * (2 * 9 + 2 * 3) + 3 * 1536)
    assert memory("--steps 0 --layers 4") - memory("--steps 0 --layers 3") == 4 * layer
    assert memory("--steps 0") <= 0.15 * memory("")


# ---- The log ----


def test_tokens_and_time_go_on_across_a_resume(tmp_path, text):
    flags = f"{SMALL} --data {text} --seq-len 48 --batch 2 --steps 4 --out {tmp_path}"
    start = time.time()
    train(f"{flags} --stop-after 2")
    pause = time.time()
    train(f"{flags} --resume --dp 2", ranks=2)
    log = read_log(tmp_path)
    assert [line["tokens"] for line in log] == [96, 192, 288, 384]
    times = [line["time"] for line in log]
    times = [start, *times[:2], pause, *times[2:], time.time()]
    assert times == sorted(times)


# ---- Sampling ----

SAYINGS = ["1 is red.\n", "2 is blue.\n"]  # the colour depends on a word further back


@pytest.fixture(scope="module")
def parrot(tmp_path_factory):
    """Flags for a model that knows the sayings, of which the first is four times as likely."""
    folder = tmp_path_factory.mktemp("parrot")
    # A model that has never seen a byte would not find its way back after drawing it.
    strays = [f"{chr(byte)}\n" for byte in range(1, 128) if chr(byte) not in "".join(SAYINGS)]
    lines = SAYINGS[:1] * 3200 + SAYINGS[1:] * 800 + strays
    random.Random(0).shuffle(lines)
    (folder / "text").write_text("".join(lines))
    flags = "--layers 1 --dim 32 --heads 2 --kv-heads 2 --head-dim 32 --ffn 64 --threads 1"
    flags += " --seq-len 32 --batch 4 --steps 500 --vocab 128 --lr 5e-3 --min-lr 1e-4"
    train(f"{flags} --data {folder}/text --out {folder}/run")
    return f"--init {folder}/run/latest --steps 0 --seq-len 32 --threads 1"


def sampled(flags, ranks=1, backend="cpu"):
    console = train(flags, backend, ranks).stdout
    return re.split(r"^sample .*\n", console, flags=re.M)[1].removesuffix("\n")


def test_a_sample_follows_the_model(parrot):
    text = sampled(f"{parrot} --sample 2000")  # far past --seq-len
    lines = text.splitlines(keepends=True)
    first, second = (lines.count(saying) / len(lines) for saying in SAYINGS)
    assert len(text) == 2000 and first + second > 0.9
    assert second == pytest.approx(0.2, abs=0.08)


@pytest.mark.parametrize("before", ["", SAYINGS[0] * 5], ids=["short", "longer than --seq-len"])
@pytest.mark.parametrize("saying", SAYINGS)
def test_a_sample_goes_on_from_the_prompt(parrot, before, saying):
    prompt, rest = before + saying[:5], saying[5:]
    assert sampled(f"{parrot} --sample {len(rest)} --prompt '{prompt}'") == prompt + rest


@pytest.mark.parametrize("backend", CUDA_SOURCE)
def test_cuda_source_samples(parrot, backend):
    assert sampled(f"{parrot} --sample 4 --prompt '2 is '", 2, backend) == "2 is blue"


def test_a_sample_depends_on_the_seed_and_not_on_the_split():
    flags = f"--init {LLAMA} --steps 0 --seq-len 24 --bitwise 4 --sample 8 --prompt {'abcde' * 4}"
    one = sampled(flags)
    for ranks, split in [(4, ""), (2, "--attention ulysses"), (4, "--dp 2 --fsdp all")]:
        assert sampled(f"{flags} {split}", ranks) == one
    assert sampled(f"{flags} --seed 1") != one


def test_training_ends_with_the_sample_of_its_checkpoint(tmp_path, text):
    flags = "--seq-len 64 --bitwise 2 --sample 12 --seed 0"
    trained = sampled(f"{SMALL} {flags} --data {text} --steps 5 --offload --out {tmp_path}", 2)
    assert trained == sampled(f"{flags} --init {tmp_path}/latest --steps 0")


def test_a_sample_shorter_than_the_ranks(parrot):
    assert sampled(f"{parrot} --sample 1 --prompt 1", 4) == "1 "


def test_an_empty_prompt_is_refused(parrot):
    assert "--prompt" in refused(f"{parrot} --sample 5 --prompt ''")


def test_a_sample_sends_no_command_to_the_terminal():
    text = sampled(f"{SMALL} --threads 1 --steps 0 --seq-len 4 --sample 300 --prompt '\x9b\x1bé'")
    assert text.startswith("\ufffd??é") and not re.search(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", text)


def test_what_cannot_be_sampled_is_refused(tmp_path):
    np.save(tmp_path / "ids.npy", text_ids("<u2"))
    shutil.copytree(LLAMA, tmp_path / "model")
    (tmp_path / "model/tokenizer.json").write_text("{}")
    for flags in (
        f"{SMALL} --vocab 257 --steps 0",
        f"{SMALL} --data {tmp_path}/ids.npy",
        f"--init {tmp_path}/model --steps 0",
    ):
        assert "docs/fine-tuning.md" in refused(f"{flags} --sample 5")
    assert "--sample" in refused(f"{SMALL} --data {TEXT} --prompt a")
    assert "byte 195" in refused(f"--init {LLAMA} --steps 0 --sample 5 --prompt é")
