"""What a user's program can lean on: names, keywords, flags, exit codes, JSON keys and metrics.

Run in an empty folder by a release's interpreter, this prints that release's surface.
"""

import inspect
import json
import re
import shlex
from pathlib import Path

from command import gpuwitness as command

import gpuwitness
from gpuwitness.core.home import temporary_home

# The lines of a session run in order, in one folder and one home.
SESSIONS = {
    "check": [
        "check sim:honest --expect 1xH100 --quick --policy policy.toml --out check.gwr",
        "key",
        "verify check.gwr --key mine.pub --allow-simulated",
        "verify check.gwr",
        "report check.gwr --allow-simulated --claim 'card 0 tflops'",
        "report check.gwr --allow-simulated --in-toto",
        "verify absent.gwr",
    ],
    "fleet": ["fleet hosts.txt --jobs 2 --quick --out fleet"],
    "watch": [
        "watch sim:honest --probe gemm --rounds 2 --round 1s --prometheus watch.prom --out gemm.gwr",
        "watch sim:honest --probe memory --memory 8GiB --rounds 2 --out memory.gwr",
        "watch sim:honest --probe argon2 --rounds 2 --round 1s --out argon2.gwr",
        "watch sim:honest --probe vdf --rounds 2 --round 1s --out vdf.gwr",
        "watch sim:honest --lottery fixed-time --rounds 2 --out lottery.gwr",
        "watch --lottery fixed-sample --false-alarm 1% --miss 1% --plan",
    ],
    "identity": [
        "identify sim:honest --out identify.gwr",
        "identify sim:honest",
        "cards list --simulated",
        "cards export cards.jsonl --simulated",
        "cards import cards.jsonl",
    ],
    "bench": [
        "bench sim:honest --out bench.gwr",
        "bench sim:honest --soak 1s",
        "bench cpu --from bench.gwr",
        "compare bench.gwr bench.gwr",
    ],
    "probe": ["probe sim:honest --out card.gwr"],
    "receipts": [
        "predict train.py --for h100 --save-every 1 --out said.gwr -- --unused",
        "compare said.gwr said.gwr",
        "replay said.gwr --script train.py --segments 1 --seed text",
        "verify said.gwr",
        "inspect train.py --steps 1",
    ],
}
_INPUTS = {
    "policy.toml": "measured_rate = 0.8\ndatasheet_rate = 0.55\ncapacity = 0.88\non_time = 0.95\n"
    "residual = 1e-4\nown_residual = 1e-2\n",
    "hosts.txt": "sim:honest@shared 1xH100\nsim:honest@shared 1xH100\n",
    "train.py": """import torch
model = torch.nn.Linear(16, 16).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(2):
    with torch.autocast("cuda", torch.bfloat16):
        model(torch.rand(16, 16, device="cuda")).sum().backward()
    optimizer.step()
""",
}


def _keys(value, path=""):
    """Paths to the leaves. A claim's value is a record's own, and has no fixed form."""
    if isinstance(value, dict) and value and not path.endswith("claims.value."):
        return {key for name, each in value.items() for key in _keys(each, f"{path}{name}.")}
    if isinstance(value, list) and value:
        return {key for each in value for key in _keys(each, path)}
    return {path}


def session(lines):
    """Runs them in the working folder. Gives the keys of each output, and each line's exit code."""
    for name, text in _INPUTS.items():
        Path(name).write_text(text)
    found = {}
    with temporary_home():
        Path("mine.pub").write_text(command("key").out)
        for line in lines:
            ours, *scripts = line.partition(" -- ")
            ran = command(*shlex.split(f"{ours} --json{''.join(scripts)}"))
            found[line] = {f"exit {ran.code}.", *_keys(ran.json)}
    for path in Path().rglob("*.prom"):
        samples = re.findall(r"(?m)^(\w+)\{(.*)\}", path.read_text())
        found[path.name] = {
            f"{name}.{each}." for name, text in samples for each in re.findall(r'(\w+)="', text)
        }
    for path in Path().rglob("results.jsonl"):
        found[path.name] = _keys([*map(json.loads, path.read_text().splitlines())])
    return {name: " ".join(sorted(keys)) for name, keys in found.items()}


def flags(*words):
    """Of this command and all under it."""
    options, _, commands = command(*words, "--help").out.partition("\nCommands:\n")
    found = {" ".join(words): " ".join(re.findall(r"(?m)^  (--[\w-]+)", options))}
    for name in re.findall(r"(?m)^  (\w+)", commands):
        found |= flags(*words, name)
    return found


def signatures():
    """Each parameter as `name`, or `*name` if it is keyword-only, with `=` if it may be left out."""
    public = {name: getattr(gpuwitness, name) for name in gpuwitness.__all__}
    public["Witness.product"] = gpuwitness.Witness.product
    return {
        name: " ".join(
            "*" * (each.kind is each.KEYWORD_ONLY) + each.name + "=" * (each.default is not each.empty)
            for each in inspect.signature(value).parameters.values()
        )
        for name, value in public.items()
        if name != "Verdict"
    }


if __name__ == "__main__":
    import contextlib

    sessions = {}
    for name, lines in SESSIONS.items():
        Path(name).mkdir()
        with contextlib.chdir(name):
            sessions[name] = session(lines)
    print(json.dumps({"flags": flags(), "signatures": signatures(), "sessions": sessions}, indent=1))
