"""Every check that needs a real card. `scripts/card` runs this. To add a check, add a line to a list."""

import json
import os
import re

from card_runner import Check, last_line, main

SHARED_S = 270
"""The time limit of a row that shares the card and the processors with two dozen others."""


def ours(name: str, arguments: str, figure: str, due: str = "", timeout_s: float = 90) -> Check:
    """A command of ours that must pass, with a figure that starts with `due`.

    `figure` is a format string over the result's JSON, where `card` is the first of its cards.
    """

    def shown(printed: str) -> str:
        result = json.loads(printed)
        text = figure.format_map(result | {"card": (result.get("cards") or [None])[0]})
        if not text.startswith(due):
            raise ValueError(f"{due} was due, not {text}")
        return text

    out = "{out}" if arguments.startswith("fleet") else "{out}.gwr"
    return Check(name, f"-m gpuwitness {arguments} --json --out {out}", shown, timeout_s)


def watch(probe: str, options: str) -> Check:
    figure = "{card[on_time]} of {card[rounds]} rounds on time, {card[rate]:,.4g} {unit}"
    return ours(f"watch {probe}", f"watch --probe {probe} --rounds 20 {options}", figure)


def cheat(name: str) -> Check:
    return Check(f"cheat {name}", f"benchmarks/check.py --quick --out {{out}} {name}", timeout_s=120)


def record(name: str, script: str = "") -> Check:
    against = f"examples/training/{script or name}.py --against examples/receipts/predicted/{name}.gwr"
    return ours(f"record {name}", f"record {against}", "{steps} steps as predicted", timeout_s=SHARED_S)


def stock(name: str) -> list[Check]:
    """`record --stock`, and then plain Python, are held to what a CPU said before."""
    script, said = f"examples/training/{name}.py", f"examples/receipts/stock/predicted/{name}.gwr"
    plain = f"""
        examples/training/plain.py {{out}}.safetensors {script}
        -m gpuwitness verify {said} --key examples/signers.pub --weights {{out}}.safetensors
    """
    return [
        ours(
            f"stock {name}",
            f"record {script} --stock --against {said}",
            "{steps} steps as predicted",
            timeout_s=SHARED_S,
        ),
        Check(f"plain {name}", plain, lambda printed: "the weights are as predicted", timeout_s=SHARED_S),
    ]


def as_predicted(name: str, script: str, said: str, figure: str) -> Check:
    """It takes its arguments and its ranks from the prediction."""
    kernels = "" if "pinned" in said else "--stock"
    against = f"--against examples/receipts/{said}.gwr"
    return ours(name, f"record examples/training/{script}.py {kernels} {against}", figure, timeout_s=SHARED_S)


def ranks(name: str) -> Check:
    return as_predicted(f"ranks {name}", "ddp", f"ranks/predicted/{name}", "{steps} steps as predicted")


def redone(name: str, receipt: str = "") -> Check:
    """With no `receipt` of another card's, this card makes one first."""
    script = f"examples/training/{name}.py"
    making = "" if receipt else f"-m gpuwitness record {script} --stock --out {{out}}.gwr"
    commands = f"{making}\n-m gpuwitness replay {receipt or '{out}.gwr'} --script {script} --gpu --json"
    figure = "{agreed_steps} steps agree".format_map
    return Check(
        f"replay --gpu {name}", commands, lambda printed: figure(json.loads(printed)), timeout_s=SHARED_S
    )


def tests(name: str, arguments: str) -> Check:
    def counted(printed: str) -> str:
        if "no real card" in printed or not re.search(r"\d+ passed", last_line(printed)):
            raise ValueError(f"they did not run on a card: {last_line(printed)}")
        return last_line(printed)

    options = "-m gpu --quiet -rsfE --durations 15 -p no:cacheprovider"
    return Check(name, f"-m pytest {options} {arguments}", counted, timeout_s=SHARED_S)


PROVEN = (
    "{card[model]}: {card[proven][tflops]:.0f} TFLOP/s, {card[proven][bandwidth_gbs]:,.0f} GB/s, "
    "{card[proven][memory_gib]:.1f} GiB"
)
CONDITION = (
    "; {card[links][to_card_gbs]:.0f} GB/s from the host and {card[links][to_host_gbs]:.0f} back, "
    "PCIe {card[links][pcie_generation]} x{card[links][pcie_lanes]}, in {card[links][took_s]:.2f} s; "
    "{card[health][after][memory][uncorrected]} ECC errors, Xids {card[health][after][xids]}, "
    "{card[health][after][hottest_c]} C, in {card[health][after][took_s]:.2f} s"
)
DIE_TESTS = "tests/workloads/test_die.py"
# The row `bench` does the same, with the card to itself.
BENCH_TEST = "tests/features/bench/test_kernels.py::test_a_real_card_passes_at_full_size"
WORKERS = max(1, (os.cpu_count() or 1) // 2)

ALONE = [
    # First, since a check enrols the card too.
    ours("identify", "identify", "{card[identity][outcome]}: {card[name]}", due="new-card"),
    ours("identify again", "identify", "{card[identity][outcome]}, {card[identity][score]}", due="same-card"),
    ours("check", "check", PROVEN + CONDITION),
    watch("gemm", "--round 100ms"),
    watch("argon2", "--round 100ms"),
    watch("vdf", "--round 100ms"),
    watch("memory", "--pause 0s"),
    cheat("computing"),
    cheat("holding"),
    cheat("one_as_two"),
    ours("fleet", "fleet benchmarks/card_hosts.txt --quick", "{hosts[pass]} host passed", due="1 "),
    ours("bench", "bench", "{card[measurements][0][rate]:,.0f} {card[measurements][0][unit]}", timeout_s=120),
    tests("tests of dies", DIE_TESTS),
    Check("generate", "benchmarks/decoding.py record {folder}"),
]
"""Timed, or in need of all the memory, so each has the card to itself."""

TOGETHER = [
    tests("tests", f"--numprocesses {WORKERS} --ignore {DIE_TESTS} --deselect {BENCH_TEST}"),
    record("gpt"),
    record("llama"),
    record("resnet"),
    record("large", script="gpt"),
    *stock("gpt"),
    *stock("llama"),
    redone("compiled", "examples/receipts/stock/h100/compiled.gwr"),
    redone("resnet"),
    Check(
        "generate as predicted",
        "-m gpuwitness compare examples/receipts/outputs/predicted/generate.gwr {folder}/generate.gwr --json",
        lambda printed: "{agreed_reads} reads as predicted".format_map(json.loads(printed)),
    ),
    as_predicted("evaluate", "evaluate", "outputs/predicted/evaluate", "{reads} reads as predicted"),
    # With one rank the card is its own, so that row goes over NCCL.
    *map(ranks, ("stock-1", "stock-2", "stock-3", "pinned-2", "pinned-3")),
    Check(
        "stock OpInfos",
        f"benchmarks/opinfo_sweep.py {{out}} --jobs 4 --limit-s {SHARED_S - 20}",
        timeout_s=SHARED_S,
    ),
    Check("special functions", "benchmarks/special_tables.py --check", timeout_s=SHARED_S),
    cheat("as_a100"),
    cheat("skips_tiles"),
    ours("probe", "probe", "adds as {matches}", timeout_s=SHARED_S),
]
"""Judged by their bits alone, so they share the card."""

if __name__ == "__main__":
    raise SystemExit(main(ALONE, TOGETHER))
