"""`watch` on a real card: the kernels' rates, the alarms, and the paper's experiments with their plots.

    python benchmarks/watch.py --out FOLDER [kernels] [alarms] [spilled] [remote] [curves] [beside] [cost]

Each part runs in its own process under a time limit, and adds to FOLDER/rows.jsonl; the plots are drawn from
that. Rounds are shortened to 0.1 s (two sweeps for memory) with no pause. The parts are in order of worth.
"""

import argparse
import collections
import contextlib
import itertools
import json
import math
import multiprocessing
import os
import signal
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import watch_kernels
import watch_residency
from watch_kernels import Row

import gpuwitness
from gpuwitness.cuda import driver, nvml

PROCESSES = multiprocessing.get_context("spawn")
PROBES = ("memory", "gemm", "vdf", "argon2")
MODELS = {"1B": (2048, 22), "3B": (3072, 28), "7B": (4096, 34)}  # Width and layers of a Llama.
SEQUENCES, DECODED = 16, 32
LIMITS_S = {
    "kernels": 120,
    "alarms": 540,
    "spilled": 120,
    "remote": 120,
    "curves": 120,
    "beside": 300,
    "cost": 120,
}


def infer(size: str, small: bool, running, tokens) -> None:
    """Decodes with random weights."""
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    width, layers = (128, 1) if small else MODELS[size]
    shape = {"hidden_size": width, "intermediate_size": width * 11 // 4, "num_hidden_layers": layers}
    config = LlamaConfig(**shape, num_attention_heads=width // 128, vocab_size=256 if small else 32000)
    with torch.device("cpu" if small else "cuda"), torch.inference_mode():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        while True:
            ids, cache = torch.randint(256, (SEQUENCES, 8 if small else 512)), None
            for _ in range(DECODED):
                out = model(ids, past_key_values=cache, use_cache=True)
                ids, cache = out.logits[:, -1:].argmax(-1), out.past_key_values
                tokens.value += len(ids.tolist())
                running.wait()


@contextlib.contextmanager
def tenants(sizes: list[str], small: bool):
    """Loaded, warm and paused. Gives each one's switch, and its count of tokens."""
    models = {size: (PROCESSES.Event(), PROCESSES.Value("q", lock=False)) for size in sizes}
    processes = [
        PROCESSES.Process(target=infer, args=(size, small, *models[size]), daemon=True) for size in sizes
    ]
    try:
        for process, (running, _) in zip(processes, models.values(), strict=True):
            running.set()
            process.start()
        for process, (running, tokens) in zip(processes, models.values(), strict=True):
            while tokens.value <= SEQUENCES * DECODED and process.is_alive():  # Each length is slow at first.
                time.sleep(0.1)
            running.clear()
        yield models
        if not all(process.is_alive() for process in processes):
            raise RuntimeError("a model ended")
    finally:
        for process in processes:
            process.kill()
            process.join()


def watch(probe: str, rounds: int, out: Path, small: bool, on_round, case: str = "honest", **options):
    usual = (
        {"memory": "2GiB" if small else "32GiB", "slowdown": 0.2, "pause": 0}
        if probe == "memory"
        else {"round_time": 0.25 if small else 0.1}
    )
    target = f"sim:{case}" if small else "local"
    return gpuwitness.watch(target, probe=probe, rounds=rounds, out=out, on_round=on_round, **usual | options)


def times(title: str, seen: list) -> Iterator[Row]:
    for card in watch_residency.rounds(seen).values():
        yield title, "verifier's clock", card.rounds, card.last_round_s
        yield title, "deadline", card.rounds, card.deadline_s
        yield title, "host's clock", card.rounds, card.last_reported_s or 0


def outcome(name: str, result, quiet: int) -> Iterator[Row]:
    card = result.cards[0]
    print(name, result.verdict, [finding.message for finding in result.findings], flush=True)
    yield (
        "Rounds from the change to the alarm (0: none; under 0: false)",
        "",
        name,
        (card.first_alarm_round or quiet) - quiet,
    )


def alarms(out: Path, small: bool, probes: list[str]) -> Iterator[Row]:
    quiet = 7 if small else 200
    with tenants(["7B"], small) as models:
        running, _ = models["7B"]
        for probe in probes:
            seen = []

            def note(result, seen=seen) -> None:
                seen.append(result)
                if result.cards[0].rounds == quiet:
                    running.set()

            result = watch(probe, quiet + 35, out / f"tenant-{probe}.gwr", small, note, "tenant-arrives")
            running.clear()
            yield from times(f"{probe} rounds, with a tenant after round {quiet}, s", seen)
            yield from outcome(probe, result, quiet)


def spilled(out: Path, small: bool) -> Iterator[Row]:
    result, seen = watch_residency.spilled(out / "spilled.gwr", 40, small=small)
    yield from times("Hot, then cold: the table moves to host memory, s", seen)
    yield from outcome("spilled", result, watch_residency.HOT_ROUNDS)


def remote(out: Path, small: bool) -> Iterator[Row]:
    """Ten hot rounds and five cold, near and far, with and without a read of the table before each."""
    for touched, delay_s in itertools.product((False, True), (0, 0.05)):
        name = f"{'pre-touched' if touched else 'untouched'}, {delay_s * 1000:.0f} ms away"
        _, seen = watch_residency.spilled(
            out / f"remote-{int(touched)}-{delay_s}.gwr", 15, touched=touched, delay_s=delay_s, small=small
        )
        for number, card in watch_residency.rounds(seen).items():
            yield "Hot, then cold, over a delayed pipe, s", name, number, card.last_round_s
        print(name, "cold less hot, at least:", watch_residency.gap_s(seen), "s", flush=True)


def beside(out: Path, small: bool) -> Iterator[Row]:
    """For each probe, some rounds alone and then as many beside each size of model in turn."""
    card, turn = driver.devices()[0], 2 if small else 10
    sizes = list(MODELS)[: 1 if small else None]

    def state() -> tuple[float, float]:
        return nvml.status(card.uuid)["power_w"] or 0, (card.total_bytes - card.free_bytes()) / 2**30

    with tenants(sizes, small) as models:
        for size, (running, tokens) in models.items():
            running.set()
            yield "Tokens/s beside continuous rounds", size, "none", token_rate(tokens, 0.1 if small else 2)
            power_w, models_gib = state()
            running.clear()
            yield "Power, W", size, "none", power_w
        for probe in PROBES:
            seen = {}

            def note(result, seen=seen) -> None:
                number = result.cards[0].rounds
                counts = {size: tokens.value for size, (_, tokens) in models.items()}
                seen[number] = result.cards[0].last_round_s, time.monotonic(), counts, *state()
                for place, (running, _) in enumerate(models.values(), 1):
                    (running.set if place == number // turn else running.clear)()

            watch(probe, turn * (1 + len(sizes)), out / f"beside-{probe}.gwr", small, note)
            for place, size in enumerate(["alone", *sizes]):
                before, *rounds = (seen[number] for number in range(place * turn, (place + 1) * turn + 1))
                for each in rounds:
                    yield f"Distribution of {probe} rounds beside a model, s", size, 0, each[0]
                if place:
                    decoded = rounds[-1][2][size] - before[2][size]
                    yield (
                        "Tokens/s beside continuous rounds",
                        size,
                        probe,
                        decoded / (rounds[-1][1] - before[1]),
                    )
                    yield "Power, W", size, probe, statistics.mean(each[3] for each in rounds[turn // 2 :])
            yield "Memory that a probe takes, GiB", "", probe, seen[turn][4] - models_gib


def token_rate(tokens, window_s: float) -> float:
    before = tokens.value
    time.sleep(window_s)
    return (tokens.value - before) / window_s


def cost(out: Path, small: bool) -> Iterator[Row]:
    """Pauses of up to 4 s make the cost 30 times that of the usual 120 s, and so large enough to measure."""
    marks = {}
    with tenants(["7B"], small) as models:
        running, tokens = models["7B"]
        running.set()
        alone = token_rate(tokens, 0.2 if small else 6) / 2

        def note(result) -> None:
            marks[result.cards[0].rounds] = time.monotonic(), tokens.value

        watch("memory", 12, out / "cost.gwr", small, note, pause=4, slowdown=None)
        alone += token_rate(tokens, 0.2 if small else 6) / 2
    (began_s, before), (ended_s, after) = marks[0], marks[12]
    lost_s = ended_s - began_s - (after - before) / alone
    yield "Tokens/s", "", "alone, before and after", alone
    yield "Tokens lost to residency, %", "", "measured, pauses to 4 s", 100 * lost_s / (ended_s - began_s)
    yield "Tokens lost to residency, %", "", "scaled to 120 s", 100 * lost_s / (12 * 60)


def run_part(name: str, out: Path, small: bool, probes: list[str]) -> None:
    os.setsid()  # So that its model and its worker can be ended with it.
    if name in ("kernels", "curves"):
        rows = getattr(watch_kernels, name)(small)
    else:
        rows = alarms(out, small, probes) if name == "alarms" else globals()[name](out, small)
    with (out / "rows.jsonl").open("a", buffering=1) as file:
        for row in rows:
            print(json.dumps(row), file=file)
            if isinstance(row[2], str):
                print(*row, sep=" | ", flush=True)


def draw(out: Path, note: str) -> None:
    from matplotlib.figure import Figure

    plots = collections.defaultdict(lambda: collections.defaultdict(list))
    for title, series, x, y in map(json.loads, (out / "rows.jsonl").read_text().splitlines()):
        plots[title][series].append((x, y))
    rows = math.ceil(len(plots) / 3) or 1
    figure = Figure((13, 2.9 * rows), dpi=80, layout="constrained")
    for number, (title, lines) in enumerate(plots.items(), 1):
        axes = figure.add_subplot(rows, 3, number)
        for series, points in lines.items():
            xs, ys = zip(*points, strict=True)
            if title.startswith("Distribution"):
                axes.ecdf(ys, complementary=True, label=series)
            else:
                axes.plot(xs, ys, "o" if isinstance(xs[0], str) else ".-", label=series)
        axes.set_title(title + note, fontsize=10)
        axes.set(yscale="log" if "solve" in title or "side" in title.split(",")[0].split() else "linear")
        if any(lines):
            axes.legend(fontsize=8)
    figure.savefig(out / "plots.png")


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help=", ".join(LIMITS_S))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--probe", action="append", choices=PROBES, help="for `alarms`; by default all")
    parser.add_argument("--rehearse", action="store_true", help="on simulated hosts and the software card")
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "rows.jsonl").touch()
    if arguments.rehearse:
        sys.path.append(str(Path(__file__).parents[1] / "tests"))
        from softcard import SoftCard

        os.environ.update(SoftCard().environment())
        print("SIMULATED: none of these figures says anything of a real card.", flush=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    all_ended = True
    for name in arguments.parts or LIMITS_S:
        settings = name, arguments.out, arguments.rehearse, arguments.probe or PROBES
        process = PROCESSES.Process(target=run_part, args=settings)
        process.start()
        try:
            process.join(LIMITS_S[name])
            print(f"{name}: exit code {process.exitcode}", flush=True)
            all_ended &= process.exitcode == 0
        finally:
            # Its own session gets no signal of ours, so it would load the card under whatever runs next.
            process.kill()
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    draw(arguments.out, " (simulated)" * arguments.rehearse)
    return all_ended


if __name__ == "__main__":
    raise SystemExit(not main())
