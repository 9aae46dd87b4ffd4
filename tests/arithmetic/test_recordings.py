"""The emulator against what real cards gave: our own recordings, and outside ones where they are at hand."""

import functools
from pathlib import Path

import numpy as np
import pytest
from arithmetic import recorder

from gpuwitness import catalog
from gpuwitness.arithmetic import matmul, mma_sync
from gpuwitness.arithmetic.designs import formats

RECORDINGS = Path(__file__).with_name("recordings")
OUR_CARDS = ["h200"]
CARDS = {
    "v100": "volta",
    "a100": "ampere",
    "a2": "ampere",
    "ada": "ada",
    "l40s": "ada",
    "h100": "hopper",
    "h200": "hopper",
    "b200": "blackwell",
}


def cases(path, *parts):
    with np.load(path) as file:
        for name in [key.removesuffix("." + parts[-1]) for key in file if key.endswith("." + parts[-1])]:
            yield name, *(file[f"{name}.{part}"] for part in parts)


def differing(got, want):
    return int((got.reshape(want.shape).view(np.uint32) != want.view(np.uint32)).sum())


@functools.cache
def recorded(card):
    with np.load(RECORDINGS / f"{card}.npz") as file:
        return {tuple(name.split(".")): file[name].astype(np.float32) for name in file}


def emulated(profile, call, format, kind):
    a, bt, c = recorder.inputs(call, format, kind)
    if call == "chain":
        return matmul(a, bt.T, profile, format)
    if call == "promoted":
        starts = range(0, recorder.DEPTH, 128)
        return sum(matmul(a[:, k : k + 128], bt.T[k : k + 128], profile, format) for k in starts)
    found = mma_sync(a, bt.T, profile, format, c, result=call.removeprefix("mma-"))
    # The card's fp16 NaN has only ten bits to widen.
    return found.astype(np.float16).astype(np.float32) if call == "mma-fp16" else found


@pytest.mark.parametrize("card", OUR_CARDS)
def test_every_output_of_our_own_recordings(vectors, card):
    assert set(recorded(card)) == {(*call, kind) for call in recorder.CALLS for kind in recorder.KINDS}
    missed = {case: differing(emulated(CARDS[card], *case), want) for case, want in recorded(card).items()}
    assert {case: count for case, count in missed.items() if count} == {}


@pytest.mark.parametrize(
    ("profile", "format"), [("ampere", "bf16"), ("ampere", "tf32"), ("ada", "e4m3"), ("blackwell", "e4m3")]
)
def test_another_profile_misses_most_of_a_recording(profile, format):
    case = "chain", format, "ordinary"
    assert differing(emulated(profile, *case), recorded("h200")[case]) > recorder.SIDE**2 / 2


def test_the_recordings_reach_the_ends_of_float32():
    tiny, overflow, special = (recorded("h200")["chain", "bf16", k] for k in ("tiny", "overflow", "special"))
    assert (abs(tiny[tiny != 0]) < 2.0**-126).any()
    assert 0 < np.isinf(overflow).sum() < overflow.size
    assert np.isnan(special).any()
    assert np.isfinite(special).any()


@pytest.mark.parametrize("format", ["bf16", "fp16", "tf32"])
def test_a_cards_instructions_give_the_emulators_bits(device, format):
    profile = catalog.profile_for(device.capability)
    if profile is None or "bf16" not in formats(profile):
        pytest.skip("the card is not of a known design from Ampere on")
    for kind in recorder.KINDS:
        case = "mma-fp32", format, kind
        assert differing(emulated(profile, *case), recorder.outputs(device, *case)) == 0, kind


@pytest.mark.parametrize("card", ["h100", "h200"])
def test_every_output_of_the_recorded_products(shared_data, vectors, card):
    outputs = 0
    for name, a, b, want in cases(shared_data / "products" / f"{card}.npz", "a", "b", "c"):
        format = name.split(".")[0]
        if format == "e4m3promote":
            got = sum(matmul(a[:, k : k + 128], b[k : k + 128], format="e4m3") for k in range(0, len(b), 128))
        else:
            got = matmul(a, b, format=format)
        assert differing(got, want) == 0, name
        outputs += want.size
    assert outputs == 25_920


def test_another_profile_misses_most_of_a_recorded_product(shared_data):
    with np.load(shared_data / "products" / "h100.npz") as file:
        a, b, want = (file[f"bf16.normal.{part}"] for part in "abc")
    assert differing(matmul(a, b, "ampere"), want) > want.size / 2


@pytest.mark.parametrize("card", CARDS)
def test_every_float32_output_of_the_published_instructions(shared_data, vectors, card):
    found = list(cases(shared_data / "instructions" / f"{card}.npz", "a", "b", "c", "d32"))
    assert found
    for format, a, b, c, want in found:
        call = mma_sync
        if format[0] == "e" and CARDS[card] == "hopper":  # taken with wgmma, from zero
            call, c = matmul, np.zeros_like(c)
        got = call(a[:, None], b[:, :, None], CARDS[card], format, c[:, None, None])
        assert differing(got, want) == 0, format


@pytest.mark.parametrize("card", CARDS)
def test_every_fp16_output_of_the_published_instructions(shared_data, card):
    found = list(cases(shared_data / "instructions" / f"{card}.npz", "a", "b", "c", "d16"))
    assert found
    for format, a, b, c, want in found:
        got = mma_sync(a[:, None], b[:, :, None], CARDS[card], format, c[:, None, None], result="fp16")
        assert differing(got, want) == 0, format
