"""`watch` on a real card: the kernels' rates, the alarms, and the paper's experiments with their plots.

    python benchmarks/watch.py --out FOLDER [kernels] [alarms] [spilled] [remote] [curves] [beside] [cost]

Each part runs in its own process under a time limit, and adds to FOLDER/rows.jsonl; the plots are drawn from
that. Rounds are shortened to 0.1 s (50 ms for memory) with no pause. The parts are in order of worth.
"""

import argparse
import collections
import contextlib
import itertools
import json
import multiprocessing
import os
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
def tenant(size: str, small: bool):
    """Loaded, warm and paused. Gives its switch, and its count of tokens."""
    running, tokens = PROCESSES.Event(), PROCESSES.Value("q", lock=False)
    process = PROCESSES.Process(target=infer, args=(size, small, running, tokens), daemon=True)
    process.start()
    try:
        running.set()
        while tokens.value <= SEQUENCES * DECODED and process.is_alive():  # Each length is slow at first.
            time.sleep(0.1)
        running.clear()
        yield running, tokens
        if not process.is_alive():
            raise RuntimeError("the model ended")
    finally:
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
    with tenant("7B", small) as (running, _):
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
    """Six rounds alone and twelve beside the model, for each probe and size."""
    card, last = driver.devices()[0], 18
    card.free_bytes()  # The first call makes a context.
    for size in list(MODELS)[: 1 if small else None]:
        with tenant(size, small) as (running, tokens):
            for probe in PROBES:
                seen, marks, states = [], {}, []

                def note(result, seen=seen, marks=marks, states=states) -> None:
                    seen.append(result.cards[0])
                    marks[result.cards[0].rounds] = time.monotonic(), tokens.value
                    if result.cards[0].rounds >= 6:
                        running.set()
                        states.append(
                            (nvml.status(card.uuid)["power_w"] or 0, card.total_bytes - card.free_bytes())
                        )

                watch(probe, last, out / f"beside-{size}-{probe}.gwr", small, note)
                running.clear()
                for each in seen[-last:]:
                    series = size if each.rounds > 6 else "alone"
                    yield f"Distribution of {probe} rounds beside a model, s", series, 0, each.last_round_s
                (began_s, before), (ended_s, after) = marks[6], marks[last]
                yield "Tokens/s beside continuous rounds", size, probe, (after - before) / (ended_s - began_s)
                yield "Power, W", size, probe, states[-1][0]
                yield "Memory in use, GiB", size, probe, states[-1][1] / 2**30
            running.set()
            yield "Tokens/s beside continuous rounds", size, "none", token_rate(tokens, 0.1 if small else 3)
            yield "Power, W", size, "none", nvml.status(card.uuid)["power_w"] or 0
            yield "Memory in use, GiB", size, "none", (card.total_bytes - card.free_bytes()) / 2**30


def token_rate(tokens, window_s: float) -> float:
    before = tokens.value
    time.sleep(window_s)
    return (tokens.value - before) / window_s


def cost(out: Path, small: bool) -> Iterator[Row]:
    """Pauses of up to 4 s make the cost 30 times that of the usual 120 s, and so large enough to measure."""
    marks = {}
    with tenant("7B", small) as (running, tokens):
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
    for number, (title, lines) in enumerate(plots.items()):
        axes = Figure(layout="constrained").subplots()
        for series, points in lines.items():
            xs, ys = zip(*points, strict=True)
            if title.startswith("Distribution"):
                axes.ecdf(ys, complementary=True, label=series)
            else:
                axes.plot(xs, ys, "o" if isinstance(xs[0], str) else ".-", label=series or "measured")
        axes.set(title=title + note, yscale="log" if "solve" in title else "linear")
        axes.legend()
        axes.figure.savefig(out / f"plot-{number:02}.svg")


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
    all_ended = True
    for name in arguments.parts or LIMITS_S:
        settings = name, arguments.out, arguments.rehearse, arguments.probe or PROBES
        process = PROCESSES.Process(target=run_part, args=settings)
        process.start()
        process.join(LIMITS_S[name])
        print(f"{name}: exit code {process.exitcode}", flush=True)
        all_ended &= process.exitcode == 0
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, 9)
    draw(arguments.out, " (simulated)" * arguments.rehearse)
    return all_ended


if __name__ == "__main__":
    raise SystemExit(not main())
