"""gpuwitness watch"""

from pathlib import Path
from typing import Annotated, Any

import typer

import gpuwitness
from gpuwitness.views import output


def _option(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help)


def watch(
    target: output.Target = "local",
    probe: Annotated[
        str,
        _option(
            "--probe",
            "NAME",
            "What to load: gemm (tensor cores), argon2 (memory bandwidth), vdf (integer units) or memory "
            "(whether data stays on the card).",
        ),
    ] = "gemm",
    expect: Annotated[str | None, _option("--expect", "CARDS", "What was sold, such as 8xH100.")] = None,
    duration: Annotated[
        str | None, _option("--for", "TIME", "How long to watch, such as 7d. By default 1h.")
    ] = None,
    rounds: Annotated[int | None, _option("--rounds", "N", "Stop after this many rounds.")] = None,
    round_time: Annotated[
        str | None,
        _option(
            "--round",
            "TIME",
            "The length of one round of timed work. By default 60s; "
            "for --probe memory, as long as reading the memory takes.",
        ),
    ] = None,
    pause: Annotated[
        str | None,
        _option(
            "--pause",
            "TIME",
            "The longest random pause between rounds. By default 0, or 120s for --probe memory.",
        ),
    ] = None,
    memory: Annotated[
        str | None,
        _option(
            "--memory",
            "SIZE",
            "With --probe memory, fill only this much, such as 8GiB, to leave room for your own job.",
        ),
    ] = None,
    slowdown: Annotated[
        str | None,
        _option("--slowdown", "SHARE", "The least slowdown to catch. By default 20%, or 300% with --memory."),
    ] = None,
    lottery: Annotated[
        str | None,
        _option(
            "--lottery",
            "TEST",
            "Make each round a search for rare hashes (winners). fixed-sample times a set number of them; "
            "fixed-time counts those found in a set time.",
        ),
    ] = None,
    difficulty: Annotated[
        int | None,
        _option(
            "--difficulty",
            "BITS",
            "With --lottery, the zero bits that a winning hash starts with. "
            "By default, chosen to fit --round.",
        ),
    ] = None,
    false_alarm: Annotated[
        str | None,
        _option(
            "--false-alarm",
            "SHARE",
            "The chance that one lottery round finds an honest card late. By default 1%.",
        ),
    ] = None,
    miss: Annotated[
        str | None,
        _option("--miss", "SHARE", "The chance that one lottery round misses the slowdown. By default 1%."),
    ] = None,
    plan: Annotated[
        bool, typer.Option("--plan", help="Watch nothing; print the winners and rounds that a lottery needs.")
    ] = False,
    metrics: Annotated[
        Path | None, _option("--prometheus", "FILE", "Write Prometheus metrics here after each round.")
    ] = None,
    on_alarm: Annotated[
        str | None,
        _option(
            "--on-alarm", "COMMAND", "Run this, with no shell, on an alarm or once a card can no longer pass."
        ),
    ] = None,
    out: output.Out = None,
    policy: output.PolicyFile = None,
    python: output.Python = None,
    simulate: output.Simulate = None,
    as_json: output.Json = False,
) -> None:
    """Watch a host's cards over hours or days for use by others."""
    from gpuwitness.core.errors import WitnessError
    from gpuwitness.features.watch import api
    from gpuwitness.features.watch.view import live

    try:
        if plan:
            output.finish(api.plan(slowdown, false_alarm, miss), as_json)
        if metrics and (metrics.suffix == ".gwr" or (out and out.resolve() == metrics.resolve())):
            raise WitnessError("bad-usage", f"{metrics} names a record; give --prometheus another file.")
        with live(metrics, on_alarm) as update:
            result = gpuwitness.watch(
                target,
                probe=probe,
                expect=expect,
                duration=duration,
                rounds=rounds,
                round_time=round_time,
                pause=pause,
                memory=memory,
                slowdown=slowdown,
                lottery=lottery,
                difficulty=difficulty,
                false_alarm=false_alarm,
                miss=miss,
                out=out,
                policy=policy,
                python=python,
                simulate=simulate,
                on_round=update,
            )
    except WitnessError as error:
        output.refuse(error.code, error.message, as_json)
    output.finish(result, as_json)
