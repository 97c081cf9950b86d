"""The ways to save memory: which one a run takes, and that none changes a bit."""

import json
import re
import subprocess
from functools import cache

import pytest
from curves import cases
from folders import digest
from harness import (
    BACKENDS,
    BUILD,
    ENV,
    MPIRUN,
    REFERENCE,
    error_line,
    read_log,
    refused,
    train,
    write_text,
)

# Four layers, so that each way holds less than the one before.
MODEL = "--layers 4 --dim 64 --heads 2 --kv-heads 2 --head-dim 32 --ffn 72 --seq-len 24"
FIELDS = {
    "r": "recompute",
    "o": "offload",
    "h": "optimizer_on_host",
    "w": "weights_on_host",
    "a": "repeats_attention",
}
WORDS = {
    "r": "recomputes",
    "o": "offloads",
    "h": "master weights",
    "w": "fetches each unit's weights",
    "a": "repeats attention",
}
GIB = 1 << 30


def plan(flags, backend="cpu", ranks=1):
    found = json.loads(train(f"{flags} --plan {ranks} --json", backend).stdout)
    found["way"] = "".join(letter for letter, field in FIELDS.items() if found[field])
    return found | {"device": found["memory_bytes"][0], "host": sum(found["host_bytes"])}


def way_taken(output):
    line = "".join(re.findall(r"^savings .*", output, re.M))
    return "".join(letter for letter, words in WORDS.items() if words in line)


def ways(flags, backend="cpu", ranks=1):
    """The flags that make a run take each way. Each has a byte too little for another way."""
    found, needs = {}, {}

    def add(device, host=GIB):
        limits = f"--memory {device / GIB!r} --host-memory {host / GIB!r}"
        chosen = plan(f"{flags} {limits}", backend, ranks)
        assert chosen["fits"] and chosen["device"] <= device and chosen["host"] <= host
        found[chosen["way"]], needs[chosen["way"]] = limits, chosen
        return chosen["device"]

    device = GIB
    for _ in range(3 if backend == "cpu" else 4):
        device = add(device - 1)
    if backend != "cpu":
        add(needs["r"]["device"] - 1, 0)
        for way in ("ro", "roh"):
            add(needs[way]["device"], needs[way]["host"] - 1)
        add(needs["ro"]["device"] - 1, needs["roh"]["host"] - 1)
    if backend != "cpu" and needs[""]["fsdp"] == ranks:
        device = add(device - 1)
        add(device, needs["rohw"]["host"] - 1)
        add(needs["roh"]["device"] - 1, needs["rohw"]["host"] - 1)
    assert not plan(f"{flags} --memory {(device - 1) / GIB!r}", backend, ranks)["fits"]
    return found


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_way_comes_in_its_turn_and_changes_no_bit(text, tmp_path, backend):
    val = write_text(tmp_path / "val.txt", 100, seed=1)
    flags = f"{MODEL} --data {text} --val-data {val} --val-windows 1 --val-every 1 --steps 2"
    found = ways(flags, backend)
    on_a_gpu = ["", "r", "ro", "roh", "ra", "roa", "roha", "rh", "rohw", "rohwa", "rhw"]
    assert list(found) == (["", "r", "ra"] if backend == "cpu" else on_a_gpu)
    for way, limits in found.items():
        done = train(f"{flags} {limits} --out {tmp_path}/run-{way}", backend)
        assert way_taken(done.stdout) == way
        assert digest(tmp_path / f"run-{way}") == digest(tmp_path / "run-")


def most_frugal(flags, backend, ranks):
    """A plan that does not fit has the figures of the last way."""
    need = plan(f"{flags} --memory 0", backend, ranks)
    return f"--memory {need['device'] / GIB!r} --host-memory {need['host'] / GIB!r}"


@pytest.mark.parametrize(
    "backend, ranks, split",
    [
        ("cpu", 3, "--fsdp all --doc-token 46"),
        ("cpu", 2, "--attention ulysses --bitwise 4 --offload"),
        ("cpu", 4, "--attention hybrid --fsdp 2"),
        ("cpu", 2, "--dp 2 --batch 4"),
        ("emu", 1, "--batch 2"),
        ("emu", 2, "--fsdp all --doc-token 46"),
        ("emu", 2, "--attention ulysses --bitwise 4"),
        ("emu", 4, "--attention hybrid --fsdp 2"),
        ("emu", 2, "--dp 2 --batch 2 --fsdp all"),
    ],
)
def test_a_resume_may_change_the_way_of_any_split(text, tmp_path, backend, ranks, split):
    flags = f"{MODEL} --data {text} --steps 3 {split}"
    frugal = most_frugal(flags, backend, ranks)
    train(f"{flags} --out {tmp_path}/plain", backend, ranks)
    for step, limits in enumerate([frugal, "", frugal], 1):
        part = f"{flags} {limits} --stop-after {step} --out {tmp_path}/parts --resume"
        assert ("a" in way_taken(train(part, backend, ranks).stdout)) == bool(limits)
    assert digest(tmp_path / "parts") == digest(tmp_path / "plain")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("model", sorted({c.get("model", "model") for c in cases().values()}))
def test_each_family(tmp_path, model, backend):
    flags = f"--init {REFERENCE / model} --data {REFERENCE}/text.txt --lr 0.01 --steps 2"
    flags += " --seq-len 40"
    train(f"{flags} --out {tmp_path}/a", backend)
    flags += " --offload"  # without which two layers gain nothing from the last way
    done = train(f"{flags} {most_frugal(flags, backend, 1)} --out {tmp_path}/b", backend)
    assert "a" in way_taken(done.stdout) and digest(tmp_path / "a") == digest(tmp_path / "b")


def test_all_schedules_of_offloading(text, tmp_path):
    """One rank, so that no wait of attention's stands in for a missing one."""
    flags = f"{MODEL} --seq-len 8 --data {text} --steps 2 --batch 2"
    train(f"{flags} --out {tmp_path}/plain", "emu")
    flags += " " + ways(flags, "emu")["roha"]  # the weights' copies would bring waits of their own
    for seed in range(8):
        train(f"{flags} --out {tmp_path}/{seed}", "emu", env={"EMU_SEED": str(seed)})
        assert digest(tmp_path / str(seed)) == digest(tmp_path / "plain")


# ---- The weights on the host ----

UNTIED = "--model 8b --vocab 256"


@cache
def on_host(flags, ranks, way):
    """The flags that make a run on the emulator take one of the ways with a "w"."""
    need = plan(f"{flags} --memory 0", "emu", ranks)
    if way == "rohwa":
        return most_frugal(flags, "emu", ranks)
    if way == "rohw":
        return f"--memory {need['device'] / GIB!r}"
    host = plan(f"{flags} {on_host(flags, ranks, 'rohw')}", "emu", ranks)["host"]
    kept = plan(f"{flags} --recompute", "emu", ranks)["device"]
    kept -= plan(f"{flags} --offload", "emu", ranks)["device"]
    return f"--memory {(need['device'] + kept) / GIB!r} --host-memory {(host - 1) / GIB!r}"


def assert_peaks(output, planned):
    peaks = re.findall(r"at most (\d+) bytes on the device and (\d+) pinned", output)
    own = 32 << 20  # cuBLAS's workspace on the device, and the room for uploads on the host
    device, host = ([int(peak[i]) - own for peak in peaks] for i in (0, 1))
    assert device == pytest.approx(planned["memory_bytes"], rel=0.001)
    assert host == pytest.approx(planned["host_bytes"], abs=1024)


@pytest.mark.parametrize(
    "ranks, shape, flags, taken",
    [
        (1, "", "", "rhw rhw rohw"),
        (1, "--layers 3", "--bitwise 2", "rhw rohw"),
        (1, "--layers 2", "", "rhw rhw"),
        (1, f"{UNTIED} --layers 1", "", "rohw rohw"),
        (1, f"{UNTIED} --layers 3", "", "rhw rohwa"),
        (1, "", "--lora 8", "rhw rohw rohwa"),
        (1, "--layers 3", "--lora 8 --lora-embeddings yes", "rhw rohwa"),
        (1, UNTIED, "--lora 8 --lora-embeddings yes --bitwise 2", "rhw rohw"),
        (2, "--layers 3", "--dp 2 --batch 4", "rhw rhw rohw"),
        (2, UNTIED, "--attention ulysses --bitwise 2", "rohwa"),
        (2, "", "--lora 8", "rohw"),
        (2, f"{UNTIED} --layers 3", "--lora 8 --lora-embeddings yes", "rhw"),
    ],
)
def test_weights_on_the_host_change_no_bit(text, tmp_path, ranks, shape, flags, taken):
    """Each run has a schedule of its own. The layers' count decides which slot a head has."""
    model = f"{MODEL} {shape} --data {text} --seq-len 8"
    if "--lora" in flags:
        train(f"{model} --steps 1 --out {tmp_path}/base")
        model = f"--init {tmp_path}/base/latest --lr 0.01 --data {text} --seq-len 8"
    flags = f"{model} --steps 2 --batch 2 --fsdp all {flags}"
    train(f"{flags} --out {tmp_path}/plain", "emu", ranks)
    for seed, way in enumerate(taken.split()):
        limited = f"{flags} {on_host(flags, ranks, way)}"
        env = {"EMU_SEED": str(seed), "EMU_PEAKS": "1"}
        output = train(f"{limited} --out {tmp_path}/{seed}", "emu", ranks, env=env).stdout
        assert way_taken(output) == way
        assert digest(tmp_path / str(seed)) == digest(tmp_path / "plain"), (seed, way)
        assert_peaks(output, plan(limited, "emu", ranks))


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_model_on_the_host_is_judged_and_sampled(text, tmp_path, ranks):
    val = write_text(tmp_path / "val.txt", 100, seed=1)
    flags = f"--val-data {val} --val-windows 2 --seq-len 8 --fsdp all --sample 3 --seed 0"
    trained = f"{MODEL} {flags} --data {text} --steps 1"
    judged = f"{flags} --init {tmp_path}/0/latest --steps 0"
    outputs = [train(f"{trained} --out {tmp_path}/0", "emu", ranks).stdout]
    for n, flags in enumerate([trained, judged], 1):
        flags += f" {most_frugal(flags, 'emu', ranks)} --out {tmp_path}/{n}"
        outputs.append(train(flags, "emu", ranks).stdout)
        assert "w" in way_taken(outputs[n])
        assert read_log(tmp_path / str(n))[0]["val_loss"] == read_log(tmp_path / "0")[0]["val_loss"]
    assert len({output[output.index("\nsample") :].split("\ndone")[0] for output in outputs}) == 1


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_unit_s_copy_starts_before_the_compute_that_hides_it(text, tmp_path, ranks):
    flags = f"{MODEL} --data {text} --steps 1 --fsdp all --dp {ranks} --batch {ranks}"
    train(f"{flags} {on_host(flags, ranks, 'rhw')} --trace {tmp_path}/t.json", "emu", ranks)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    names = [e["name"] for e in events if e["ph"] == "X" and e["pid"] == events[0]["pid"]]
    hidden = {"from host": [], "to host": []}
    for i, name in enumerate(names):
        if name in hidden:  # by the loss, which has begun, or by an FFN before the next wait
            hidden[name].append(
                names[i - 1] == "loss" or "ffn" in names[i : names.index("wait", i)]
            )
    # The embedding has nothing beside it, and the first layer only the embedding's work. One rank
    # also moves the six units' sums; two add their parts to the host's directly.
    assert hidden["from host"] == [False] * 2 + [True] * (13 if ranks == 1 else 7)
    assert hidden["to host"] == ([True] * 4 + [False] * 2 if ranks == 1 else [])


def test_both_kernel_sets_keep_one_hash(text, tmp_path):
    flags = f"{MODEL} --head-dim 64 --data {text} --steps 2 --bitwise 2 --kernels hopper"
    hopper = {"EMU_ARCH": "90"}
    train(f"{flags} --out {tmp_path}/one", "emu", env=hopper)
    train(f"{flags} {most_frugal(flags, 'emu', 2)} --out {tmp_path}/two", "emu", 2, env=hopper)
    assert digest(tmp_path / "one") == digest(tmp_path / "two")


def device_of(room):
    """cuBLAS's workspace comes first, and a sixteenth of the rest is the margin."""
    return str(int(room * 16 / 15) + 16 + (32 << 20))


def test_ranks_with_different_free_memory_agree(text):
    flags = f"{MODEL} --seq-len 1k --data {text} --steps 1"
    tight = device_of(plan(f"{flags} --offload", "emu", 2)["device"])
    program = [str(BUILD / "emu/train"), *flags.split()]
    argv = [*MPIRUN, "-np", "1", *program, ":", "-np", "1", "env", f"EMU_MEMORY={tight}", *program]
    done = subprocess.run(argv, env=ENV, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0 and way_taken(done.stdout) == "ro", done.stderr

    argv[argv.index(f"EMU_MEMORY={tight}")] = f"EMU_MEMORY={device_of(1000)}"
    done = subprocess.run(argv, env=ENV, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2 and "does not fit" in error_line(done.stderr)


@pytest.mark.parametrize("split", ["", "--fsdp all --bitwise 2 --attention ulysses"])
def test_the_plan_is_what_a_device_is_asked_for(text, split):
    flags = f"{MODEL} --dim 128 --data {text} --steps 1 {split}"
    evaluation = {"none": f"--steps 0 --val-data {REFERENCE}/text.txt --val-windows 1"}
    for limits in (ways(flags, "emu", 2) | evaluation).values():
        planned = plan(f"{flags} {limits}", "emu", 2)
        output = train(f"{flags} {limits}", "emu", 2, env={"EMU_PEAKS": "1"}).stdout
        assert_peaks(output, planned)


def test_evaluation_holds_only_bf16_matrices(text, tmp_path):
    weights = plan("--model 8b --gpu h100 --steps 0 --seq-len 8")["device"]
    assert weights / 8_030_261_248 == pytest.approx(2, abs=0.01)
    # Several pieces of one matrix pass through the same room.
    val = write_text(tmp_path / "val.txt", 100, seed=1)
    flags = f"--val-data {val} --val-windows 1 --seq-len 8"
    train(f"{MODEL} {flags} --vocab 9000 --data {text} --steps 1 --out {tmp_path}/a", "emu")
    train(f"{flags} --init {tmp_path}/a/latest --steps 0 --out {tmp_path}/b", "emu")
    assert read_log(tmp_path / "b")[0]["val_loss"] == read_log(tmp_path / "a")[0]["val_loss"]


EIGHT_B = "--model 8b --attention ulysses --fsdp all"


@pytest.mark.parametrize(
    "ranks, flags, way",
    [
        (8, "--gpu h100 --host-memory 1700 --seq-len 5M", "roha"),
        (8, "--gpu h100 --host-memory 1700 --seq-len 1M", "ro"),
        (8, "--gpu h100 --seq-len 128k", ""),
        (1, "--gpu h100 --host-memory 100 --seq-len 32k", "rh"),
        (1, "--gpu h100 --host-memory 200 --seq-len 256k", "roha"),
        (8, "--gpu 4090 --host-memory 500 --seq-len 512k", "roh"),
    ],
)
def test_what_an_8b_model_fits(ranks, flags, way):
    found = plan(f"{EIGHT_B} {flags}", ranks=ranks)
    assert (found["fits"], found["way"]) == (True, way)


@pytest.mark.parametrize(
    "ranks, flags",
    [
        (1, "--lora 32 --gpu 4090 --host-memory 110 --seq-len 150k"),
        (1, "--lora 32 --gpu 3090 --host-memory 110 --seq-len 150k"),
        (1, "--lora 32 --gpu h100 --host-memory 420 --seq-len 700k"),
        (1, "--lora 32 --lora-embeddings yes --gpu 4090 --host-memory 110 --seq-len 120k"),
        (1, "--model 70b --lora 32 --gpu h100 --host-memory 800 --seq-len 256k"),
        (1, "--gpu h100 --host-memory 450 --seq-len 512k"),
        (8, "--gpu h100 --attention ulysses --host-memory 0 --seq-len 128k"),
        (8, "--gpu h100 --attention ulysses --host-memory 1700 --seq-len 5M"),
    ],
)
def test_what_fits_with_no_flag_for_sharding_or_saving(ranks, flags):
    found = plan(f"--model 8b {flags}", ranks=ranks)
    assert found["fits"] and found["weights_on_host"] == (ranks == 1)
    host = int(re.search(r"--host-memory (\d+)", flags)[1])
    assert found["host"] == found["host_total_bytes"] <= host * GIB


def test_the_shared_scratch_holds_the_widest_all_to_all():
    """In fp32 with no GQA, K and V are twice as wide as the ring's sums."""
    flags = f"{MODEL} --attention ulysses --layers 1 --steps 0"
    rows = [plan(f"{flags} --seq-len {n}k", ranks=2)["device"] for n in (8, 16)]
    x, q, kv, attended, scratch = 2 * 64, 64, 128, 64, 128
    lse, rotation, tokens, spans = 2, 32, 3, 4
    floats = x + q + kv + attended + scratch + lse + rotation + tokens + spans
    assert (rows[1] - rows[0]) / 4096 == 4 * floats


def test_a_row_of_8b_and_the_scratch_that_does_not_grow():
    short, long = (
        plan(f"{EIGHT_B} --gpu h100 --offload --memory 999 --seq-len {n}M", ranks=8) for n in (1, 2)
    )
    assert (long["device"] - short["device"]) / (1 << 17) / 1024 == pytest.approx(85, abs=0.5)


def test_too_little_host_memory_is_refused_at_once(text):
    flags = f"--data {text} --layers 1000 --dim 65536 --heads 1 --head-dim 32 --ffn 8 --seq-len 16k"
    line = refused(f"{flags} --offload", "emu", env={"EMU_MEMORY": str(1 << 40)})
    assert "of host memory, and the host has" in line


@pytest.mark.parametrize("flag", ["--memory -1", "--memory 8GB", "--host-memory nan"])
def test_a_bad_amount(text, flag):
    assert "takes a number" in refused(f"--data {text} {flag}")
