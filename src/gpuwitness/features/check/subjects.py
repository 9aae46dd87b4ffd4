"""What each card is held to: the model that was sold, and the arithmetic that its host claims."""

from collections.abc import Iterator
from typing import Any, Self

import msgspec

from gpuwitness import catalog
from gpuwitness.arithmetic import designs
from gpuwitness.arithmetic.profile_file import Profile
from gpuwitness.catalog import slices
from gpuwitness.core.policy import Policy
from gpuwitness.core.verdict import Finding, Verdict
from gpuwitness.features.check import margins, own_profile, sold
from gpuwitness.hosts.asking import CardIndex
from gpuwitness.hosts.inventory import Card, Inventory
from gpuwitness.workloads.memory import bound
from gpuwitness.workloads.memory.spec import Memory
from gpuwitness.workloads.sampled import Claimed, InputsName
from gpuwitness.workloads.size import Size

ROUNDS = ("gemm", "fp8", "memory")
GLIMPSE = "glimpse"
"""A short memory round, for cards of several hosts, which cannot keep in step."""
# For a card that the catalog lacks these only size its rounds: between an A100's and an H100's.
_GUESSED_TFLOPS_AN_SM = 3
_GUESSED_GBS_A_GIB = 30


class Request(msgspec.Struct, frozen=True, kw_only=True):
    target: str
    count: int | None = None
    models: tuple[str, ...] = ()
    """Any of these will do. With none, the host's own claim is tested."""
    quick: bool = False
    profile: Profile | None = None
    """The user's own, for cards that the catalog or the profiles lack."""
    cards: tuple[CardIndex, ...] | None = None
    """Those to test, if not all."""

    def tests(self, card: "Subject") -> bool:
        return self.cards is None or card.index in self.cards

    @classmethod
    def of(cls, target: str, expected: catalog.Expectation | None, **rest: Any) -> Self:
        count, models = (expected.count, expected.models) if expected else (None, ())
        return cls(target=target, count=count, models=tuple(model.name for model in models), **rest)

    def miscounted(self, shown: int, tested: int) -> Iterator[Finding]:
        if self.count is not None and not tested <= self.count <= shown:
            message = f"The host shows {shown} card{'s' * (shown > 1)}, not the {self.count} expected."
            fewer = shown < self.count
            yield (
                Finding("missing-cards", message, Verdict.DEGRADED)
                if fewer
                else Finding("extra-cards", message)
            )


class Subject(msgspec.Struct, frozen=True):
    index: int
    card: Card
    model: catalog.Model | None
    """Whose figures the card must prove. None if the catalog has none to offer."""
    profile: str | None
    findings: tuple[Finding, ...] = ()
    own_designs: dict[str, designs.Design] | None = None
    """From the user's profile, where the card is held to that."""
    reported: catalog.Model | None = None
    """What its host says that it is."""

    @property
    def _designs(self) -> dict[str, designs.Design]:
        return self.own_designs or (designs.PROFILES[self.profile] if self.profile else {})

    @property
    def memory_mib(self) -> int:
        """A card that reports more than was sold must prove that too, since its user will count on it."""
        sizes = (
            each.nearest_memory_mib(self.card.memory_mib) for each in (self.model, self.reported) if each
        )
        return max(sizes, default=self.card.memory_mib)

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
        return rates.get(round_name)

    def likely_rate(self, round_name: str) -> float:
        if round_name in ("memory", GLIMPSE):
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
        return catalog.ceiling(self.reported or named)

    @property
    def refill(self) -> bound.Refill:
        model = self.reported or self.model
        # A slice has the whole card's link.
        return bound.Refill.of(
            model and catalog.named(slices.split(model.name)[0]), self.card.sm_count, self.likely_rate("gemm")
        )

    def shortened(self, walk: Memory, size: Size, hidden_share: float = 0.5) -> Memory:
        return bound.shortened(walk, size, walk.likely_rate(self.claimed()), self.refill, hidden_share)

    def needed_rate(self, round_name: str, policy: Policy) -> float:
        return margins.needed_share(self.model, policy) * (self.claimed_rate(round_name) or 0)

    def holds_memory_at(self, proven_gbs: float, policy: Policy) -> bool:
        """A card that reads too slowly may not be reading its own memory at all."""
        return proven_gbs >= self.needed_rate("memory", policy)


def subjects(request: Request, inventory: Inventory) -> list[Subject]:
    return [_subject(index, card, request) for index, card in enumerate(inventory.cards)]


def _subject(index: int, card: Card, request: Request) -> Subject:
    reported = catalog.identify(card.name, card.memory_mib)
    profile = reported.profile if reported else catalog.profile_for(card.capability)
    model, findings = sold.held_to(card, reported, profile, request.models)
    own_designs = None
    if request.profile is not None:
        known = bool(model and model.profile)
        own_designs, note = own_profile.designs_for(request.profile, index, card, known=known)
        profile = own_profile.NAME if own_designs else profile
        findings.append(note)
    findings += sold.standing(card, model, profile)
    own = tuple(msgspec.structs.replace(finding, card=index) for finding in findings)
    return Subject(index, card, model, profile, own, own_designs, reported)
