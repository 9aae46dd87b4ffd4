"""Holds `inspect`'s claims to a real card: the tf32 share by the outputs' bits, and the model of stock draws.

    python benchmarks/inspection.py --out FOLDER [--rehearse]

A rehearsal runs on the CPU with stand-ins for the card. It tries this script, and confirms nothing.
"""

import argparse
import json
import os
import runpy
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from gpuwitness.features.inspection.philox import THREADS, Launch, uniform

PART_S = 240
RESNET = Path(__file__).parents[1] / "examples" / "training" / "resnet.py"
# A third of its multiply-adds are in a convolution, and the rest in a linear layer.
MIXED = """
import argparse, torch
parser = argparse.ArgumentParser()
for name in ("--device", "--steps", "--matmul", "--conv"):
    parser.add_argument(name)
options = parser.parse_args()
if options.matmul:
    torch.set_float32_matmul_precision("high")
if options.conv:
    torch.backends.cudnn.allow_tf32 = False
conv, linear = torch.nn.Conv2d(64, 64, 3, padding=1), torch.nn.Linear(64, 1152)
optimizer = torch.optim.SGD(torch.nn.ModuleList([conv, linear]).to(options.device).parameters())
x = torch.randn(8, 64, 32, 32, device=options.device, requires_grad=True)
linear(conv(x).movedim(1, -1)).sum().backward()
optimizer.step()
"""
SCRIPTS = {
    "resnet": [],
    "resnet-imagenet": ["--side=224", "--batch=64"],
    "mixed": [],
    "mixed-matmul-tf32": ["--matmul=1"],
    "mixed-no-tf32": ["--conv=1"],
}
aten = torch.ops.aten
# Where each product's factors stand among its arguments. A convolution's backward pass has two products.
FACTORS = {aten.mm: (0, 1), aten.bmm: (0, 1), aten.addmm: (1, 2), aten.convolution: (0, 1)}
GRADIENTS = {(True, False, False): (0, 2), (False, True, False): (0, 1)}


class Bits(TorchDispatchMode):
    """Redoes each product on factors of 1 and -1, whose sums are exact in any order, then again with a
    thirteenth bit set in each. tf32 cannot see that bit, so its outputs alone keep every bit."""

    def __init__(self, rehearse: bool) -> None:
        super().__init__()
        self.rehearse, self.rows = rehearse, []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket in FACTORS:
            self.measure(op, args, FACTORS[op.overloadpacket])
        elif op.overloadpacket is aten.convolution_backward:
            for wanted, factors in GRADIENTS.items():
                if args[-1][wanted.index(True)]:
                    self.measure(op, (*args[:-1], list(wanted)), factors)
        return op(*args, **kwargs or {})

    def measure(self, op, args, factors) -> None:
        signs = [torch.empty_like(x).bernoulli_().mul_(2).sub_(1) if torch.is_tensor(x) else x for x in args]
        nudge = 1 if self.rehearse and self.allowed(op) else 1 + 2**-12
        plain, nudged = op(*signs), op(*(x * nudge if i in factors else x for i, x in enumerate(signs)))
        work = flop_registry[op.overloadpacket](*signs, out_val=plain) // 2
        a, b = (y if torch.is_tensor(y) else y[args[-1].index(True)] for y in (plain, nudged))
        shapes = [list(args[i].shape) for i in factors]
        row = {"operator": str(op), "shapes": shapes, "work": work, "allowed": self.allowed(op)}
        self.rows.append(row | {"tf32": torch.equal(a, b)})

    @staticmethod
    def allowed(op) -> bool:
        switch = torch.backends.cudnn.conv if "convolution" in str(op) else torch.backends.cuda.matmul
        return switch.fp32_precision == "tf32"


def precision(name: str, folder: Path, rehearse: bool) -> dict:
    script, arguments = RESNET, ["--steps=1", *SCRIPTS[name]]
    if name.startswith("mixed"):
        script = folder / f"{name}.py"
        script.write_text(MIXED)
    arguments += ["--width=8", "--batch=2", "--side=64"] * (rehearse and script == RESNET)
    command = [
        sys.executable,
        "-m",
        "gpuwitness",
        "inspect",
        "--json",
        script,
        "--",
        *arguments,
        "--device=cuda",
    ]
    said = json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=PART_S / 2, check=False).stdout)
    sys.argv = [str(script), *arguments, f"--device={'cpu' if rehearse else 'cuda'}"]
    with Bits(rehearse) as bits:
        runpy.run_path(str(script), run_name="__main__")
    total, tf32 = (sum(row["work"] for row in bits.rows if row["tf32"] or every) for every in (True, False))
    claimed = sum(row["multiply_adds"] for row in said["products"] if row["precision"] == "tf32")
    return {
        "agrees": (total, tf32) == (said["multiply_adds"], claimed),
        "within_the_bound": not any(row["tf32"] and not row["allowed"] for row in bits.rows),
        "tf32_share_claimed": claimed / said["multiply_adds"],
        "tf32_share_by_bits": tf32 / total,
        "rows": bits.rows,
    }


def card_threads(rehearse: bool) -> int:
    if rehearse:
        return THREADS["L4"]
    card = torch.cuda.get_device_properties(0)
    return card.multi_processor_count * card.max_threads_per_multi_processor


def draws(rehearse: bool) -> dict:
    """Draws in a row from one seed, so that each also tests where the one before left the generator."""
    threads, rows = card_threads(rehearse), []
    for seed in (0, 2**40 + 12345):
        torch.manual_seed(seed)
        offset = 0
        for count in (1, 1000, threads, threads + 1, 4 * threads, 4 * threads + 1, 10 * threads + 7, 5):
            ours, other = (
                uniform(seed, offset, count, n, np.arange(count)) for n in (threads, threads - 2048)
            )
            theirs = ours if rehearse else torch.rand(count, device="cuda").cpu().numpy()
            wrong, control = (int((x.view("u4") != theirs.view("u4")).sum()) for x in (ours, other))
            rows.append(
                {"seed": seed, "elements": count, "wrong": wrong, "wrong_for_a_smaller_card": control}
            )
            offset += Launch(count).advance(threads)
    controlled = all(row["wrong_for_a_smaller_card"] for row in rows if row["elements"] >= threads)
    return {
        "agrees": controlled and not any(row["wrong"] for row in rows),
        "threads": threads,
        "listed_as": [card for card, each in THREADS.items() if each == threads],
        "rows": rows,
    }


def offsets(rehearse: bool) -> dict:
    """How far the other modelled operators move the generator."""
    threads, rows = card_threads(rehearse), []
    count = 10 * threads + 8
    x = torch.ones(count, device="cpu" if rehearse else "cuda")
    for name, (per_call, draw) in {
        "normal": (4, lambda: torch.randn_like(x)),
        "normal, float64": (2, lambda: torch.randn_like(x.double())),
        "bernoulli": (4, lambda: x.clone().bernoulli_(0.5)),
        "randint": (4, lambda: torch.randint_like(x.long(), 1000)),
        "randint, wide": (2, lambda: torch.randint_like(x.long(), 1 << 28)),
        "multinomial": (4, lambda: torch.multinomial(x, 1)),
        "dropout": (4, lambda: torch.nn.functional.dropout(x)),
        "dropout, bf16": (4, lambda: torch.nn.functional.dropout(x.bfloat16())),
    }.items():
        torch.manual_seed(0)
        draw()
        model = Launch(count, per_call).advance(threads)
        card = model if rehearse else torch.cuda.default_generators[0].get_offset()
        rows.append({"operator": name, "model": model, "card": card})
    return {"agrees": all(row["model"] == row["card"] for row in rows), "rows": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--part", choices=["draws", "offsets", *SCRIPTS], help="Only this one.")
    options = parser.parse_args()
    folder, rehearse, name = options.out.resolve(), options.rehearse, options.part
    folder.mkdir(parents=True, exist_ok=True)
    if name:
        part = {"draws": draws, "offsets": offsets}.get(name)
        found = part(rehearse) if part else precision(name, folder, rehearse)
        found |= {
            "card": "simulated" if rehearse else torch.cuda.get_device_name(),
            "torch": torch.__version__,
        }
        (folder / f"{name}.json").write_text(json.dumps(found, indent=1))
        print(name, {key: value for key, value in found.items() if key != "rows"})
        sys.exit(not found["agrees"])
    # A process to each part, since settings are global.
    command = ["timeout", str(PART_S), sys.executable, __file__, *sys.argv[1:], "--part"]
    parts = ("draws", "offsets", *SCRIPTS)
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 2)) as pool:
        ends = list(pool.map(lambda name: subprocess.run([*command, name], check=False), parts))
    failed = [name for name, end in zip(parts, ends, strict=True) if end.returncode]
    sys.exit(f"Not confirmed: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
