"""The design that `predict --for` names."""

import os

from gpuwitness import catalog
from gpuwitness.arithmetic.profile_file import load_profile, matching
from gpuwitness.core.errors import WitnessError
from gpuwitness.runtime.versions import PROFILES


def profile_of(card: str) -> str:
    if card.strip().lower() in PROFILES:
        return card.strip().lower()
    if card.lower().endswith(".json") or os.path.isfile(card):  # noqa: PTH113  # It never raises.
        return _profile_like(card)
    try:
        expected = catalog.parse_expect(card)
    except WitnessError as error:
        raise WitnessError("bad-card", error.message.replace("--expect", "--for")) from None
    if (expected.count or 1) > 1:
        raise WitnessError("several-gpus", f"Receipts cover one GPU, not {expected.text}.")
    if (profile := expected.models[0].profile) not in PROFILES:
        raise WitnessError(
            "bad-card", f"Receipts need one of the designs {', '.join(PROFILES)}; {expected.text} is not."
        )
    return profile


def _profile_like(path: str) -> str:
    """The built-in profile that adds as a probed card does, in the formats that training multiplies."""
    probed = load_profile(path)
    used = {name: probed.formats[name] for name in probed.formats.keys() - {"e4m3", "e5m2"}}
    names = [name for name in matching(used) if name in PROFILES]
    if len(used) < 3 or not names:
        raise WitnessError(
            "bad-card",
            f"Receipts need a card that adds bf16, fp16 and tf32 as one of {', '.join(PROFILES)} does; "
            f"the profile {path} does not show that.",
        )
    # `record` names a card's profile by its compute capability.
    due = catalog.profile_for(probed.capability)
    return due if due in names else names[0]
