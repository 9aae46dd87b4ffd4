"""A tour that needs no GPU. Each verdict is reached live, and it passes only if all are the right ones."""

import zipfile
from collections.abc import Iterator
from pathlib import Path

from gpuwitness.cli.demo.view import DemoResult, Step
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.home import temporary_home
from gpuwitness.core.progress import Progress
from gpuwitness.core.verdict import Finding, Result, Verdict, verdict_of
from gpuwitness.features.check.api import check
from gpuwitness.features.receipts.commands import replay
from gpuwitness.features.receipts.receipt import read_receipt
from gpuwitness.features.verify.steps import verify

_CHEATS = {
    "renamed": ("An A100 that calls itself an H100", Verdict.FAIL),
    "skips-work": ("A card that computes nine tiles in ten", Verdict.FAIL),
    "one-as-eight": ("One card shown as eight", Verdict.DEGRADED),
    "memory-held": ("A card on which another tenant holds 30 GB", Verdict.DEGRADED),
    "bad-memory": ("A card with one bad bit of memory", Verdict.FAIL),
}
_SAMPLES = Path(__file__).with_name("samples")
_SIGNERS = _SAMPLES / "signers.pub"
_TASK, _STEPS = "Checking records and simulated hosts", 5 + len(_CHEATS)


def demo(progress: Progress) -> DemoResult:
    steps: list[Step] = []
    findings: list[Finding] = []
    progress(_TASK, 0, _STEPS)
    with temporary_home() as folder:
        try:
            for step in _steps(folder):
                steps.append(step)
                progress(_TASK, len(steps), _STEPS)
        except WitnessError as error:
            if error.code not in ("no-torch", "other-version"):
                raise
            findings.append(Finding(error.code, f"A training receipt was not replayed. {error.message}"))
    findings += (
        Finding("demo-went-wrong", f"{step.title}: the verdict should be {step.expected}.", Verdict.ERROR)
        for step in steps
        if step.result.verdict is not step.expected
    )
    return DemoResult(
        verdict=verdict_of(findings), simulated=True, findings=tuple(findings), steps=tuple(steps)
    )


def _steps(folder: Path) -> Iterator[Step]:
    def host(name: str) -> tuple[str, Result]:
        return f"gpuwitness check sim:{name}", check(f"sim:{name}", out=folder / f"{name}.gwr")

    def record(path: Path) -> tuple[str, Result]:
        return f"gpuwitness verify {path.name} --key {_SIGNERS.name}", verify(path, key=_SIGNERS)

    real, changed, receipt = _SAMPLES / "check.gwr", folder / "changed.gwr", _SAMPLES / "receipt.gwr"
    yield Step("A real card's record, with every opened answer computed again", Verdict.PASS, *record(real))
    _change_one_bit(real, changed)
    yield Step("The same record with one bit changed", Verdict.FAIL, *record(changed))
    yield Step("An honest H100", Verdict.PASS, *host("honest"))
    for name, (title, expected) in _CHEATS.items():
        yield Step(title, expected, *host(name))
    yield Step(
        f"Five steps of training on a real {read_receipt(receipt).setup.machine}, redone here to the byte",
        Verdict.PASS,
        "gpuwitness replay receipt.gwr --script train.py",
        replay(receipt, script=_SAMPLES / "train.py"),
    )
    stock = _SAMPLES / "stock.gwr"
    yield Step(
        f"The same on PyTorch's own kernels, as a real {read_receipt(stock).setup.machine} ran them",
        Verdict.PASS,
        "gpuwitness replay stock.gwr --script train.py",
        replay(stock, script=_SAMPLES / "train.py"),
    )


def _change_one_bit(source: Path, copy: Path) -> None:
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(copy, "w") as new:
        largest = max(old.infolist(), key=lambda member: member.file_size)
        for member in old.infolist():
            data = bytearray(old.read(member))
            if member is largest:
                data[len(data) // 2] ^= 1
            new.writestr(member.filename, bytes(data))
