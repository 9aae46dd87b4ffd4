"""`probe` on a real card: its own calls, and then the products of a training step.

    python benchmarks/probe.py --out FOLDER [--rehearse]

Each part runs in a process of its own, under a time limit. The records keep every output of the card, so
what is not recovered can be studied afterwards without it.
"""

import argparse
import json
import multiprocessing
import sys
import time
from pathlib import Path

import msgspec

import gpuwitness
from gpuwitness import catalog
from gpuwitness.arithmetic.profile_file import Call
from gpuwitness.features.probe.kind import ProbeResult
from gpuwitness.features.probe.recover import CALLS
from gpuwitness.features.probe.run import run_probe
from gpuwitness.hosts.session import connect
from gpuwitness.views.terminal import rendered

LIMIT_S = 90
TOKENS = 8192
GPT2_LAYERS = ((768, 2304), (768, 768), (768, 3072), (3072, 768))
TRAINING = (
    *(call for call in CALLS if call.engine == "chain" and call.format in ("bf16", "tf32")),
    *(Call("linear", "bf16", TOKENS, outputs, inputs) for inputs, outputs in GPT2_LAYERS),
    *(Call("library", "bf16", outputs, inputs, TOKENS) for inputs, outputs in GPT2_LAYERS),
    Call("linear", "bf16", 768, 768, TOKENS),
    Call("library", "bf16", 1024, 768, 5027),  # Unaligned, as a vocabulary is.
    *(Call("convolution", "tf32", 8192, channels, 9 * channels) for channels in (128, 512)),
)
PARTS = {"probe": CALLS, "training": TRAINING}


def summary(result: ProbeResult) -> dict[str, object]:
    assert result.record is not None
    due = result.profile and catalog.profile_for(result.profile.capability)
    return {
        "simulated": result.simulated,
        "recovered_as_its_profile": due in result.matches,
        "verifies": gpuwitness.verify(result.record, allow_simulated=True).verdict == result.verdict,
        "result": msgspec.to_builtins(result),
    }


def part(name: str, target: str, folder: Path) -> None:
    started_s = time.monotonic()
    with connect(target) as session:
        result = run_probe(session, out=folder / f"{name}.gwr", calls=PARTS[name])
    figures = {"elapsed_s": round(time.monotonic() - started_s, 1)}
    print(rendered(result)[1], end="")
    figures |= summary(result)
    (folder / f"{name}.json").write_text(json.dumps(figures, indent=2))
    print({key: value for key, value in figures.items() if key != "result"})
    sys.exit(not (figures["recovered_as_its_profile"] and figures["verifies"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--rehearse", action="store_true", help="Run on a simulated host.")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in PARTS:
        process = multiprocessing.get_context("spawn").Process(
            target=part, args=(name, "sim:honest" if options.rehearse else "local", options.out)
        )
        process.start()
        process.join(LIMIT_S)
        process.kill()
        process.join()
        if process.exitcode:
            failed.append(name)
    sys.exit(f"Failed or ran out of time: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
