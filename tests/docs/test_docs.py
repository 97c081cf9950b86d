"""The docs say what the program does: their commands run, and what they name exists."""

import json
import os
import re
import signal
import subprocess
from graphlib import TopologicalSorter

import pytest
from harness import BUILD, ENV, ROOT, SMALL, read_log, train
from patches import apply, patches_in
from processes import descendants

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ANY_HOST = {  # lets a plain mpirun work as root and on one core
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def page(name):
    return (ROOT / name).read_text()


def commands(name):
    """Every line that shows a command of train must be one that the pattern finds."""
    found = re.findall(r"^    (\S.*\./train .*|\./train .*)$", page(name), re.MULTILINE)
    assert len(found) == page(name).count("./train --") > 0, name
    return [line for line in found if "--init" not in line]  # tests/slow has those that download


@pytest.mark.parametrize(
    "line",
    sorted(
        {c for name in ("README.md", "docs/tour.md", "docs/splitting.md") for c in commands(name)}
    ),
)
def test_commands_run_as_written(line, tmp_path):
    (tmp_path / "train").symlink_to(BUILD / "cpu/train")
    for name in ("docs", "README.md"):
        (tmp_path / name).symlink_to(ROOT / name)
    done = subprocess.run(
        line, shell=True, cwd=tmp_path, env=ENV | ANY_HOST, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert ("imbalance" if "--plan" in line else "tokens/s") in done.stdout


def test_the_answers_of_the_exercises():
    exercises = re.findall(
        r"`(--plan [^`]*)`[^`]*`(\w+)`[^`]*?\*\*([\d.]+)\*\*", page("docs/exercises.md")
    )
    assert len(exercises) == page("docs/exercises.md").count("`--plan ") > 0
    for flags, field, answer in exercises:
        value = json.loads(train(f"{flags} --json").stdout)[field]
        assert round(max(value) if isinstance(value, list) else value, 2) == float(answer), flags


def test_the_readme_maps_every_folder_of_the_trainer():
    rows = "".join(re.findall(r"^\| `.*", page("README.md"), re.MULTILINE))
    for top in ("run", "model", "attention", "data", "backend"):
        for folder in {path.parent for path in ROOT.glob(f"{top}/*/*.[ch]")} | {ROOT / top}:
            assert f"`{folder.relative_to(ROOT)}/`" in rows


def test_the_patch_that_changes_the_model_applies():
    apply(*patches_in("docs/changing-the-model.md"), ROOT, "--check")


def test_no_calls_between_the_files_of_run_go_in_a_circle():
    def symbols(source, option):
        argv = ["nm", "-gj", option, BUILD / f"cpu/{source.relative_to(ROOT)}.o"]
        return set(subprocess.check_output(argv, text=True, timeout=60).split())

    offers = {source: symbols(source, "--defined-only") for source in ROOT.glob("run/**/*.c")}
    needs = {source: symbols(source, "--undefined-only") for source in offers}
    calls = {a: {b for b in offers if needs[a] & offers[b]} for a in offers}
    assert ROOT / "run/out/folder.c" in calls[ROOT / "run/run.c"]
    TopologicalSorter(calls).prepare()  # raises on a cycle


def anchors(path):
    headings = re.findall(r"^#+ (.*)$", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", h.lower()).replace(" ", "-") for h in headings}


@pytest.mark.parametrize(
    "path", [*PAGES, *ROOT.glob("C*.md"), ROOT / "tests/emu/README.md"], ids=lambda path: path.name
)
def test_what_a_page_names_exists(path):
    text = path.read_text()
    for label, link in re.findall(r"\[([^\]]*)\]\((?!https?:)([^)]*)\)", text):
        file, _, anchor = link.partition("#")
        target = path.parent / file if file else path
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
        if function := re.fullmatch(r"`(\w+)`", label):
            definition = rf"^(    DEVICE )?\w.*[ *]{function[1]}\("
            assert re.search(definition, target.read_text(), re.MULTILINE), label
    for name in re.findall(
        r"(?<![\w/.])(?:scripts|tests|backend|attention|run|model)/[\w/.-]*\w",
        text,
    ):
        assert (ROOT / name).exists(), name


def test_the_readme_lists_every_page():
    assert all(f"(docs/{path.name})" in page("README.md") for path in PAGES[1:])


def test_the_flag_table_matches_help():
    shown = re.findall(r"^  (--\S+(?: \S+)?) {2,}(.*) \[(.*)\]$", train("--help").stdout, re.M)
    table = re.findall(r"^\| `(--.*?)` \| (.*) \| (.*) \|$", page("docs/flags.md"), re.M)
    table = [(flag.replace("\\|", "|"), *rest) for flag, *rest in table if flag != "--model"]
    assert table == shown and len(shown) == train("--help").stdout.count("\n  --")


@pytest.mark.parametrize("backend, b", [("cpu", 4), ("emu", 2)])
@pytest.mark.parametrize("ring, ulysses", [(8, 1), (1, 4), (3, 2)])
def test_the_formulas_for_a_split_match_the_plan(backend, b, ring, ulysses):
    n, ranks = 512, ring * ulysses
    names = dict(b=b, n=n, R=ring, U=ulysses, D=256, H=8, G=4, d=64, F=640)
    state, layer, kept, least, *sent = re.findall(
        r"^\| [A-Z].* \| `(.*?)`", page("docs/splitting.md"), re.M
    )

    def value(formula):  # neighbours multiply
        return eval(re.sub(r"(?<=[\w)]) (?=[\w(])", "*", formula), names)

    def plan(flags):
        flags += f" --plan {ranks} --attention hybrid --ulysses-degree {ulysses} --json"
        flags += f" --seq-len {n * ranks} --dim 256 --heads 8 --kv-heads 4 --head-dim 64 --ffn 640"
        return json.loads(train(flags, backend).stdout)

    assert plan("")["bytes_sent"][0] == sum(map(value, sent))
    names["P"] = 256 * (2 + 64 * (2 * 8 + 2 * 4) + 3 * 640)  # of one layer
    weights = value(state) if backend == "emu" else 16 * names["P"]
    for flags, formula in (("", layer), ("--recompute", kept), ("--memory 0", least)):
        plans = (plan(f"{flags} --layers {count}") for count in (2, 3))
        two, three = (p["memory_bytes"][0] + p["host_bytes"][0] for p in plans)
        squares = 8 * (names["P"] // 4096)  # for the gradient's norm
        assert three - two == weights + value(formula) + squares


def test_the_table_of_plans():
    rows = re.findall(r"^\| `(--model .*?)` \| (\d) \| (.*) \|$", page("docs/splitting.md"), re.M)
    assert len(rows) >= 3
    ways = [
        "fits",
        "recompute",
        "offload",
        "optimizer_on_host",
        "weights_on_host",
        "repeats_attention",
    ]
    for flags, way, stated in rows:
        plan = json.loads(train(f"{flags} --json").stdout)
        device, host = plan["memory_bytes"][0] / 2**30, sum(plan["host_bytes"]) / 2**30
        assert stated == f"{device:.1f} GiB | {host:,.0f} GiB | {plan['seconds_per_step']:,.0f} s"
        assert plan["fits"] and max(n for n, name in enumerate(ways, 1) if plan[name]) == int(way)


@pytest.mark.parametrize(
    "sent, whole_job",
    [("SIGUSR1", False), ("SIGUSR2", False), ("SIGTERM", False), ("SIGTERM", True)],
)
def test_the_job_script_saves_and_then_finishes(text, tmp_path, disturbed, sent, whole_job):
    (script,) = re.findall(r"```bash\n(.*?)```", page("docs/clusters.md"), re.DOTALL)
    # An mpirun that heard SIGTERM would kill its ranks within two seconds, so this save is slower.
    slow = f"LD_PRELOAD={disturbed['LD_PRELOAD']} DISTURB=slow DISTURB_PATH={tmp_path}/run/"
    tools = {
        "scontrol": f'echo "$@" >{tmp_path}/requeued',
        # The script's own flags, with a small model and data in place of the large ones.
        "context-train": f'shift 2; exec env $SLOW {BUILD}/cpu/train "$@" {SMALL} --vocab 256 '
        f"--data {text} --threads 1 --seq-len 32 --steps $STEPS --out {tmp_path}/run",
    }
    for name, body in tools.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    env = ENV | ANY_HOST | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "7"}
    (tmp_path / "hosts").write_text("localhost slots=2\n")  # two ranks, however many cores
    env |= dict.fromkeys(
        ["OMPI_MCA_orte_default_hostfile", "PRTE_MCA_prte_default_hostfile"], f"{tmp_path}/hosts"
    )

    def start(**more):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE}
        return subprocess.Popen(["bash", "-c", script], env=env | more, **streams)

    with start(STEPS="100000", SLOW=slow if whole_job else "") as job:
        assert any(line.startswith(b"step") for line in job.stdout)
        others = descendants(job.pid)
        assert len(others) >= 3  # mpirun and its ranks
        for pid in [job.pid, *others] if whole_job else [job.pid]:
            os.kill(pid, signal.Signals[sent])
        job.communicate(timeout=60)
    if sent == "SIGTERM":
        assert job.returncode == 75 and not (tmp_path / "requeued").exists()
    else:  # the script asks for this only after status 75
        assert job.returncode == 0 and (tmp_path / "requeued").read_text() == "requeue 7\n"
    stopped = len(read_log(tmp_path / "run"))
    assert os.readlink(tmp_path / "run/latest") == f"step-{stopped}"

    with start(STEPS=str(stopped + 2)) as job:  # a resume checks every byte of the checkpoint
        console = job.communicate(timeout=60)[0].decode()
    assert job.returncode == 0 and f"resuming from step {stopped}\n" in console
    assert [r["step"] for r in read_log(tmp_path / "run")] == list(range(1, stopped + 3))
