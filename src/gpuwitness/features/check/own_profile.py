"""Which cards a check holds to a user's own profile, and in which formats."""

from gpuwitness.arithmetic.designs import PROFILES, Design
from gpuwitness.arithmetic.profile_file import Profile
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding
from gpuwitness.hosts.inventory import Card

NAME = "probed"
# The coarsest designs that `leaves` allows for when it tells a near miss from a wrong answer. Against a
# coarser one, an honest card's sums could count as wrong.
_COARSEST = {
    "bf16": PROFILES["volta"]["fp16"],
    "fp16": PROFILES["volta"]["fp16"],
    "e4m3": PROFILES["ada"]["e4m3"],
}
# The blocks that the card's reference kernel holds and that divide a round's depth.
_LENGTHS = (4, 8, 16, 32)
# No product of a round's inputs has a lower exponent, so a floor up to this cuts nothing.
_LEAST_TOP = -8


def designs_for(
    profile: Profile, index: int, card: Card, known: bool
) -> tuple[dict[str, Design] | None, Finding]:
    """`known` says that the catalog gives the card's arithmetic. A file never overrides that."""
    usable = {name: design for name, design in profile.designs().items() if _is_usable(name, design)}
    if known:
        why = "the catalog knows how this card adds"
    elif card.capability != profile.capability:
        why = f"it is of '{printable(profile.card)}', which has another compute capability"
    elif not usable.keys() & {"bf16", "fp16"}:
        why = "it has no bf16 or fp16 design that a check can use"
    else:
        source = f"{'a simulated ' * profile.simulated}'{printable(profile.card)}'"
        message = f"Its arithmetic in {', '.join(usable)} is held to the given profile, of {source}."
        return usable, Finding("own-profile", message, card=index)
    return None, Finding("unused-profile", f"The given profile is not used: {why}.", card=index)


def _is_usable(format: str, design: Design) -> bool:
    coarsest = _COARSEST.get(format)
    return (
        coarsest is not None
        and design.length in _LENGTHS
        and design.length >= coarsest.length
        and design.fraction_bits >= coarsest.fraction_bits
        and design.keep_bits >= coarsest.keep_bits
        and design.floor <= _LEAST_TOP
    )
