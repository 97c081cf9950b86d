"""What does not fit names the remedies that work, and no others."""

import json
import re

import pytest
from harness import REFERENCE, SMALL, refused, train


def fits(flags):
    return json.loads(train(f"{flags} --json").stdout)["fits"]


def remedies(message):
    return re.findall(r"It would fit (.*?)\.(?= |$)", message, re.M)


def follow(flags, remedy):
    word, change = remedy.split(" ", 1)
    return f"{flags} {change}" if word == "with" else flags.replace(change, "")


@pytest.mark.parametrize(
    "flags",
    [
        "--plan 8 --gpu 4090 --seq-len 64k --fsdp 1",
        "--plan 8 --gpu h100 --attention ulysses --seq-len 4M --host-memory 500",
        "--plan 8 --gpu h100 --attention ulysses --seq-len 4M --fsdp 1",
        "--plan 8 --gpu h100 --seq-len 5M",
        "--plan 8 --gpu h100 --seq-len 4M --dp 4 --batch 4",
        "--plan 16 --gpu h100 --seq-len 8M --dp 2 --batch 2 --attention ulysses",
        "--plan 8 --gpu 4090 --seq-len 512k --bitwise 8",
        "--plan 8 --gpu 4090 --seq-len 512k --bitwise 2x4 --ulysses-degree 4",
        "--plan 4 --gpu a100-40 --seq-len 2M --attention hybrid --ulysses-degree 2",
        "--plan 3 --gpu 3090 --seq-len 1M --fsdp 3",
        "--plan 1 --gpu 4090 --seq-len 64k --bitwise 1",
        "--plan 1 --gpu 4090 --seq-len 4k --host-memory 32",
        "--plan 1 --gpu 4090 --seq-len 150k",
        "--plan 1 --gpu 4090 --seq-len 150k --lora 32 --lora-embeddings yes",
        "--plan 1 --gpu 4090 --seq-len 150k --lora 32 --host-memory 16",
        "--plan 1 --gpu h100 --seq-len 64k --lora 32 --offload --host-memory 1",
        "--plan 1 --gpu h100 --seq-len 256k --memory 20",
        "--plan 1 --gpu h100 --seq-len 256k --model 70b --host-memory 800",
        "--plan 2 --gpu l40s --seq-len 1M --steps 0 --memory 10",
        "--plan 2 --gpu 3090 --model 70b --host-memory 64",
    ],
)
def test_each_remedy_fits(flags):
    flags = f"--model 8b {flags}"
    output = train(flags).stdout
    named = remedies(output)
    assert "It does not fit" in output and named
    for remedy in named:
        assert fits(follow(flags, remedy)), remedy
        if least := re.fullmatch(r"with (--memory|--host-memory) (\d+)", remedy):
            assert not fits(f"{flags} {least[1]} {int(least[2]) - 1}"), remedy
    others = {"--fsdp all", "--bitwise none", "--dp 1", "--attention hybrid", "--lora 32"}
    others -= {"--bitwise none"} if "--ulysses-degree" in flags else set()
    others -= {"--dp 1"} if "ulysses" in flags else set()
    for change in others:
        assert (f"with {change}" in named) == fits(f"{flags} {change}"), change


def test_where_nothing_would_do():
    output = train("--plan 1 --model 70b --gpu 3090 --memory 0 --host-memory 0").stdout
    assert "No change of one flag" in output and not remedies(output)


def test_the_remedies_of_a_run(text):
    flags = f"--init {REFERENCE}/llama --data {text} --steps 1 --lr 0.01 --seq-len 64 --bitwise 1"
    need = json.loads(train(f"{flags} --plan 1 --memory 0 --json").stdout)["memory_bytes"][0]
    flags += f" --memory {(need - 4096) / 2**30!r}"
    named = remedies(refused(flags))
    assert {"--bitwise", "--memory", "--seq-len"} <= {remedy.split()[1] for remedy in named}
    for remedy in named:
        assert "step" in train(follow(flags, remedy)).stdout


def test_a_larger_host_is_not_named_without_the_flag_that_limits_it(text):
    flags = f"--data {text} {SMALL} --layers 1000 --dim 65536 --seq-len 16k --offload"
    line = refused(f"{flags} --host-memory 1", "emu", env={"EMU_MEMORY": str(1 << 40)})
    (remedy,) = (remedy for remedy in remedies(line) if "on a host" in remedy)
    allowed, free = map(int, re.findall(r"\d+", remedy))
    assert f"with --host-memory {allowed} " in remedy and allowed < free
    assert fits(f"{flags} --plan 1 --gpu h100 --memory 1000 --host-memory {allowed}")
