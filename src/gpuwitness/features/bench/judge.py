"""What one output's witnesses come to."""

from collections.abc import Iterator, Sequence

from gpuwitness.core.text import counted
from gpuwitness.core.verdict import Finding, Label, Verdict
from gpuwitness.features.bench import exact, freivalds
from gpuwitness.features.bench.results import Fault, Guard, Step

# A wrong order of adding, or a wrong design, leaves under 20% of float32 outputs as they should be.
_FEW = 0.01


def confirms_the_design(checked: exact.Checked) -> bool:
    return checked.recomputed > 0 and checked.wrong <= _FEW * checked.recomputed


def of_bits(name: str, checked: exact.Checked, bits_are_known: bool) -> Iterator[Finding]:
    if not checked.committed:
        message = f"The samples of the {name} do not match the host's first answer: a fault or a lie."
        yield Finding("bad-proof", message, Verdict.FAIL)
    if not checked.wrong:
        return
    count = counted(checked.wrong, "element")
    if checked.far or bits_are_known:
        message = f"The {name} has {count} wrong, as the CPU confirms: {_place(checked.faults[0])}."
        yield Finding("wrong-answer", message, Verdict.FAIL)
    else:
        message = (
            f"The {name} has {count} close to the CPU's, but not the same. "
            "The card or its library may add in another way; `gpuwitness probe` shows how."
        )
        yield Finding("near-miss", message, Verdict.INCONCLUSIVE)


def of_residuals(name: str, residuals: freivalds.Residuals, cap: float, far: float) -> Iterator[Finding]:
    """Beyond `far`, a residual that is over its tolerance accuses."""
    for guard, each in sorted(residuals.items()):
        said = f"The {name} has a residual of {each.residual:.1e} in its {guard}"
        decision = freivalds.decision({guard: each}, cap)
        if decision == "wrong":
            message = f"{said}, where rounding explains at most {each.tolerance(float('inf')):.1e}."
            yield Finding(
                "large-residual", message, Verdict.FAIL if each.residual > far else Verdict.INCONCLUSIVE
            )
        elif decision == "too coarse":
            message = f"{said}. Rounding explains that, but the policy allows only {cap:.1e}."
            yield Finding("too-coarse", message, Verdict.INCONCLUSIVE)


def guards(residuals: freivalds.Residuals, cap: float, label: Label) -> tuple[Guard, ...]:
    return tuple(
        Guard(name, each.residual, each.floor, each.tolerance(cap), label)
        for name, each in sorted(residuals.items())
    )


def outcome(findings: Sequence[Finding]) -> str:
    return f"reject: {', '.join(dict.fromkeys(each.code for each in findings))}" if findings else "accept"


def transcript(
    digest: str, checked: exact.Checked, tests: tuple[Guard, ...], outcome: str
) -> tuple[Step, ...]:
    return (
        Step("acquire", f"output {digest[:16]}"),
        *[Step("witness", f"{checked.wrong:,} wrong of {checked.recomputed:,} elements recomputed")]
        * bool(checked.recomputed),
        *(
            Step("witness", f"{each.name}: residual {each.residual:.1e}, tolerance {each.tolerance:.1e}")
            for each in tests
        ),
        Step("decide", outcome),
    )


def _place(fault: Fault) -> str:
    bits = f"bit {fault.bits[0]}" if len(fault.bits) == 1 else f"{len(fault.bits)} bits"
    run = f" of run {fault.run:,}" if fault.run else ""
    return f"{bits} at row {fault.row}, column {fault.column}{run} (0x{fault.found}, not 0x{fault.expected})"
