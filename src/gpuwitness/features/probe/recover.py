"""The whole recovery, version 1: a pure function of a black box, a seed and the calls to ask about."""

from typing import Annotated, Literal, get_args

import msgspec

from gpuwitness.arithmetic.profile_file import Call, FormatName, Order, Parameters
from gpuwitness.core import limits
from gpuwitness.features.probe.black_box import Box, Declined, NotRecovered, inquire
from gpuwitness.features.probe.blocks import read_design, whole_blocks
from gpuwitness.features.probe.orders import read_order

Status = Literal["recovered", "not-recovered", "not-offered", "unanswered"]
Calls = Annotated[tuple[Call, ...], msgspec.Meta(max_length=limits.PROBE_CALLS)]

CALLS = (
    # Given a small shape, a library may pick an older instruction than the design's own. At this one,
    # recordings from an H100 and an H200 are one chain of Hopper's blocks.
    *(Call("chain", format, 2048, 2048, 256) for format in get_args(FormatName)),
    Call("library", "bf16", 2048, 2048, 4096),
    Call("library", "bf16", 768, 768, 16384),  # A weight's gradient in GPT-2.
    Call("library", "bf16", 128, 128, 16384),
    Call("library", "bf16", 8, 4096, 4096),  # Decoding a batch of eight.
    Call("library", "e4m3", 2048, 2048, 1024),
    Call("linear", "bf16", 2048, 3072, 768),
    Call("convolution", "tf32", 8192, 256, 9 * 256),
    Call("convolution", "tf32", 8192, 64, 9 * 64),
)
ROUND_TRIPS = 7
_TORCH_ENGINES = ("linear", "convolution")
_NOT_OFFERED = ("no-engine", "no-torch")


class Outcome(msgspec.Struct, frozen=True, kw_only=True):
    call: Call
    status: Status
    reason: str | None = None
    parameters: Parameters | None = None
    """The format's, where the call is its `chain`."""
    order: Order | None = None
    confirmed_outputs: int = 0


def recover(box: Box, seed: bytes, calls: Calls = CALLS) -> list[Outcome]:
    """An outcome for each call. A format's design is read through its `chain` call."""
    chains = {call: read_design(call) for call in calls if call.engine == "chain"}
    outcomes: dict[Call, Outcome] = {}
    found: dict[str, Parameters] = {}
    for call, end in inquire(box, chains).items():
        if isinstance(end, Parameters):
            found[call.format] = end
        else:
            outcomes[call] = _failed(call, end)

    # PyTorch comes last, so that a worker which it brings down has given all else.
    for in_torch in (False, True):
        inquiries = {}
        for call in calls:
            if call.format in found and call not in outcomes and (call.engine in _TORCH_ENGINES) == in_torch:
                design = found[call.format].design()
                asked = whole_blocks(call, design.length) if call in chains else call
                inquiries[call] = read_order(asked, design, seed)
        for call, result in inquire(box, inquiries).items():
            if isinstance(result, tuple):
                outcomes[call] = Outcome(
                    call=call,
                    status="recovered",
                    parameters=found.get(call.format) if call in chains else None,
                    order=result[0],
                    confirmed_outputs=result[1],
                )
            else:
                outcomes[call] = _failed(call, result)
                if call in chains:
                    found.pop(call.format, None)

    # An order stands only on a confirmed design.
    lost = {call.format: outcomes[call].status for call in chains if call.format not in found}
    return [
        outcomes[call]
        if call in chains or call.format in found
        else Outcome(
            call=call, status=lost.get(call.format, "not-recovered"), reason=f"{call.format} has no design"
        )
        for call in calls
    ]


def _failed(call: Call, end: NotRecovered | Declined) -> Outcome:
    if isinstance(end, NotRecovered):
        return Outcome(call=call, status="not-recovered", reason=str(end))
    return Outcome(
        call=call, status="not-offered" if end.code in _NOT_OFFERED else "unanswered", reason=end.message
    )
