"""The thresholds that turn proven figures into a verdict. They belong to the reader, not to the record."""

import re
import tomllib
from os import PathLike
from typing import Annotated

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.files import read_bounded
from gpuwitness.core.text import printable

Share = Annotated[float, msgspec.Meta(ge=0, le=1)]


class Policy(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    measured_rate: Share = 0.80
    """The share of a catalog rate that must be proven, where the rate was measured on a real card."""
    datasheet_rate: Share = 0.55
    """The same for a datasheet's rate: a real H100 sustains only 68% of its datasheet's."""
    capacity: Share = 0.88
    """The share of the card's memory that must be proven."""
    on_time: Share = 0.95
    """The share of a watch's rounds that must be on time, and of its span that must be free of gaps."""
    residual: Share = 1e-4
    """The most relative error in a benchmark's output: above what float32 sums leave, and below fp8's."""
    own_residual: Share = 1e-2
    """The same for a user's own product, where rounding the result to bf16 alone leaves 1.7e-3."""


def load_policy(path: str | PathLike[str] | None) -> Policy:
    if path is None:
        return Policy()
    try:
        text = read_bounded(path, limits.POLICY_BYTES).decode("utf-8-sig")
        # Even a line that starts with # can hold a key, if a string that began above it ends there.
        lines = (line for line in text.split("\n") if not re.fullmatch(r"\s*#[^\"']*", line))
        if any(line.count(".") > limits.POLICY_DOTS_A_LINE for line in lines):
            raise ValueError(f"a line has over {limits.POLICY_DOTS_A_LINE} dots")
        table = tomllib.loads(text)
        settings = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
        if len(settings) < len(table):
            raise ValueError("it gives one setting twice")
        return msgspec.convert(settings, Policy, strict=False)
    except OSError as error:
        raise WitnessError("bad-policy", f"Cannot read the policy {path}: {error.strerror}.") from None
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise WitnessError(
            "bad-policy",
            f"The policy {path} cannot be used ({printable(str(error))}); write UTF-8 TOML lines such as "
            f"`capacity = 0.88`, with any of: {', '.join(Policy.__struct_fields__)}.",
        ) from None
