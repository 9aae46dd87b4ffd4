"""What each card is held to: the model that was sold, and the arithmetic that its host claims."""

from collections.abc import Iterator

import msgspec

from gpuwitness import catalog
from gpuwitness.arithmetic import designs
from gpuwitness.arithmetic.profile_file import Profile
from gpuwitness.core.policy import Policy
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding, Verdict
from gpuwitness.features.check import own_profile
from gpuwitness.hosts.inventory import Card, Inventory
from gpuwitness.workloads.sampled import Claimed, InputsName

ROUNDS = ("gemm", "fp8", "memory")
# For a card that the catalog lacks these only size its rounds: between an A100's and an H100's.
_GUESSED_TFLOPS_AN_SM = 3
_GUESSED_GBS_A_GIB = 30
_AS_GOOD = 0.95  # At their power limits, an H200 multiplies a little more slowly than an H100.


class Request(msgspec.Struct, frozen=True, kw_only=True):
    target: str
    count: int | None = None
    models: tuple[str, ...] = ()
    """Any of these will do. With none, the host's own claim is tested."""
    quick: bool = False
    profile: Profile | None = None
    """The user's own, for cards that the catalog or the profiles lack."""


class Subject(msgspec.Struct, frozen=True):
    index: int
    card: Card
    model: catalog.Model | None
    """Whose figures the card must prove. None if the catalog has none to offer."""
    profile: str | None
    findings: tuple[Finding, ...] = ()
    own_designs: dict[str, designs.Design] | None = None
    """From the user's profile, where the card is held to that."""

    @property
    def _designs(self) -> dict[str, designs.Design]:
        return self.own_designs or (designs.PROFILES[self.profile] if self.profile else {})

    @property
    def memory_mib(self) -> int:
        return self.model.nearest_memory_mib(self.card.memory_mib) if self.model else self.card.memory_mib

    @property
    def rounds(self) -> tuple[str, ...]:
        return tuple(name for name in ROUNDS if "e4m3" in self._designs or name != "fp8")

    def inputs(self, round_name: str) -> InputsName:
        if self.profile is None:
            return "integers"
        if round_name == "fp8":
            return "e4m3"
        return "bf16" if "bf16" in self._designs else "fp16"

    def design(self, round_name: str) -> designs.Design | None:
        return self._designs[self.inputs(round_name)] if self.profile else None

    def claimed_rate(self, round_name: str) -> float | None:
        """TFLOP/s, or GB/s for the memory round."""
        if self.model is None:
            return None
        rates = {"gemm": self.model.tflops, "fp8": self.model.fp8_tflops, "memory": self.model.bandwidth_gbs}
        return rates[round_name]

    def likely_rate(self, round_name: str) -> float:
        if round_name == "memory":
            guess = _GUESSED_GBS_A_GIB * self.card.memory_mib / 1024
        else:
            guess = _GUESSED_TFLOPS_AN_SM * self.card.sm_count
        return self.claimed_rate(round_name) or guess

    def claimed(self, round_name: str = "gemm") -> Claimed:
        """An engine is tested against the design that the driver reports, whatever name the card goes by."""
        inputs, profile = self.inputs(round_name), catalog.profile_for(self.card.capability)
        engine = designs.design(profile, inputs) if profile and inputs in designs.formats(profile) else None
        if self.own_designs:
            profile, engine = self.profile, self.design(round_name)
        return Claimed(
            sm_count=self.card.sm_count,
            memory_mib=self.card.memory_mib,
            tflops=self.likely_rate("fp8" if round_name == "fp8" else "gemm"),
            bandwidth_gbs=self.likely_rate("memory"),
            inputs=inputs,
            design=self.design(round_name),
            engine_design=engine,
            strict=engine is not None and profile in designs.MEASURED,
        )

    @property
    def ceiling(self) -> catalog.Ceiling:
        """Of the card that the host reports, which may be better than the one that it is held to."""
        named = self.model if self.model and self.model.goes_by(self.card.name) else None
        return catalog.ceiling(catalog.identify(self.card.name, self.card.memory_mib) or named)

    def needed_rate(self, round_name: str, policy: Policy) -> float:
        share = policy.measured_rate if self.model and self.model.measured else policy.datasheet_rate
        return share * (self.claimed_rate(round_name) or 0)


def subjects(request: Request, inventory: Inventory) -> list[Subject]:
    by_name = {model.name: model for model in catalog.models()}
    expected = [by_name[name] for name in request.models if name in by_name]
    return [_subject(index, card, expected, request.profile) for index, card in enumerate(inventory.cards)]


def _subject(index: int, card: Card, expected: list[catalog.Model], own: Profile | None) -> Subject:
    reported = catalog.identify(card.name, card.memory_mib)
    profile = reported.profile if reported else catalog.profile_for(card.capability)
    model, findings = reported, []
    if expected and reported not in expected:
        # A host that admits to another design is tested as that, so that its honest bits are no lie.
        same_design = profile is not None and profile == expected[0].profile
        model = expected[0] if same_design else reported
        said = f"The host reports '{printable(card.name)}', not the {expected[0].name} that was expected"
        if same_design:
            verdict = _stand_in(card, reported, expected[0])
            findings.append(Finding("other-model", f"{said}, and is held to the latter.", verdict, index))
        else:
            verdict = Verdict.DEGRADED if reported or profile else Verdict.INCONCLUSIVE
            findings.append(Finding("other-model", f"{said}.", verdict, index))
    elif expected and reported and _is_lesser(reported, expected[0]):
        message = (
            f"It is held only to the {reported.name} that the host reports, which a part of a better card "
            f"could pass for. If you were sold the {expected[0].name}, expect it by that name."
        )
        findings.append(Finding("lesser-variant", message, card=index))
    own_designs = None
    if own is not None:
        own_designs, note = own_profile.designs_for(own, index, card, known=bool(model and model.profile))
        profile = own_profile.NAME if own_designs else profile
        findings.append(note)
    findings += _standing(index, card, model, profile)
    return Subject(index, card, model, profile, tuple(findings), own_designs)


def _stand_in(card: Card, reported: catalog.Model | None, sold: catalog.Model) -> Verdict:
    """The best that another model of the sold design can get."""
    if reported:
        return Verdict.DEGRADED if _is_lesser(reported, sold) else Verdict.PASS
    # With the right name and an odd size, the proof of its memory decides.
    return Verdict.PASS if sold.goes_by(card.name) else Verdict.INCONCLUSIVE


def _is_lesser(model: catalog.Model, other: catalog.Model) -> bool:
    figures = "tflops", "bandwidth_gbs", "memory_mib"
    return any(getattr(model, name) < _AS_GOOD * getattr(other, name) for name in figures)


def _standing(index: int, card: Card, model: catalog.Model | None, profile: str | None) -> Iterator[Finding]:
    if card.mig:
        message = "The host reports a MIG slice, which is a part of a card; others may rent the rest."
        yield Finding("mig-slice", message, card=index)
    if model is None:
        message = f"The catalog has no '{printable(card.name)}', so its figures have nothing to be held to."
        yield Finding("unknown-card", message, Verdict.INCONCLUSIVE, index)
    elif profile is None:
        message = f"How the {model.name} adds is not known, so only integer operations can be proven."
        yield Finding("unknown-arithmetic", message, Verdict.INCONCLUSIVE, index)
    elif not model.measured:
        message = f"The {model.name} is untested: it is held only to its datasheet, with a wide margin."
        yield Finding("untested-model", message, card=index)
