"""Reads `--expect` as people type it."""

import difflib
import functools
import re
import unicodedata

import msgspec

from gpuwitness.catalog.models import Model, models
from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable

_BRANDS = "(?:nvidia|geforce|tesla|rtx)*"
_NEAR = 0.7
_FILLER = ("tensorcore", "gpus", "gpu", "cards", "card")
# Without a sign between them, a number of four digits is a model, as in "4090 24GB".
_COUNT_FIRST = re.compile(r"(?:(\d+) ?[x*]|(\d{1,3}) )(.+)")
_COUNT_LAST = re.compile(r"(.+?)(?:(?<![rg]t)x|[*:]) ?(\d+)|(.+) (\d+) ?x")


class Expectation(msgspec.Struct, frozen=True):
    count: int | None
    models: tuple[Model, ...]
    """Any of these will do; the commonest is first."""
    text: str


def parse_expect(text: str) -> Expectation:
    if found := find_expect(text):
        return found
    shown, plain = printable(text), _plain(text)
    if len(plain) > limits.TEXT_CHARS:
        raise WitnessError("bad-expect", "--expect is too long; give a count and a model, such as 8xH100.")
    if _match(plain):
        raise WitnessError("bad-expect", f"--expect '{shown}' asks for no cards; give 1 or more.")
    raise WitnessError("bad-expect", f"--expect '{shown}' {_advice(_readings(plain))}")


def find_expect(text: str) -> Expectation | None:
    """For text that may well name no card, since working out advice is slow."""
    plain = _plain(text)
    found = _match(plain) if len(plain) <= limits.TEXT_CHARS else None
    return Expectation(*found, printable(text)) if found and found[0] != 0 else None


def _plain(text: str) -> str:
    plain = " ".join(unicodedata.normalize("NFKC", text).lower().split())
    return re.sub("[\N{MULTIPLICATION SIGN}\N{MULTIPLICATION X}]", "x", plain).replace("gib", "gb")


def _match(plain: str) -> tuple[int | None, tuple[Model, ...]] | None:
    for count, name in _readings(plain):
        typed = _squeezed(name)
        if matches := tuple(
            model for model in models() if _pattern(model.family, model.words).fullmatch(typed)
        ):
            return count, matches
    return None


def _readings(plain: str) -> list[tuple[int | None, str]]:
    """Each way to part a count from a name. "4090x2" has two, and only the catalog can choose."""
    readings: list[tuple[int | None, str]] = []
    if first := _COUNT_FIRST.fullmatch(plain):
        readings.append((int(first[1] or first[2]), first[3]))
    if last := _COUNT_LAST.fullmatch(plain):
        readings.append((int(last[2] or last[4]), last[1] or last[3]))
    return [*sorted(readings, key=lambda reading: reading[0] or 0), (None, plain)]


def _squeezed(name: str) -> str:
    return re.sub(r"[\s_,()'\"\u2010-\u2015-]", "", name.lower())


@functools.cache
def _pattern(name: str, own_words: tuple[str, ...]) -> re.Pattern[str]:
    family = _squeezed(name).removeprefix("rtx")
    # "H100s" is a plural, but a V100S is another card.
    plural = "" if family == "v100" else "s?"
    words = "|".join((*own_words, *_FILLER))
    return re.compile(f"{_BRANDS}(?:{words})*{family}{plural}(?:{words})*")


def _advice(readings: list[tuple[int | None, str]]) -> str:
    count, name = readings[0]
    typed = re.sub(_BRANDS, "", _squeezed(name))
    families = list(dict.fromkeys(model.family for model in models()))
    known = {
        re.sub(_BRANDS, "", _squeezed(each)): each
        for each in (*families, *(model.name for model in models()))
    }
    # "L4" is also the start of other cards' names.
    named = [each for each in families if each != "L4" and re.sub(_BRANDS, "", _squeezed(each)) in typed]
    if len(named) > 1:
        return "names more than one model; expect one model a host, or leave --expect out."
    # The letter O for a zero is the commonest slip, and too far for difflib in so short a name.
    scores = {key: difflib.SequenceMatcher(None, typed.replace("o", "0"), key).ratio() for key in known}
    best = max(scores, key=scores.__getitem__)
    advice = f"write it like 8xH100, with one of {', '.join(families)},"
    if named:
        # A guess at the variant could name a weaker card.
        variants = (model.name for model in models() if model.family in named)
        advice = f"write a count, an x and one of {', '.join(variants)},"
    elif scores[best] >= _NEAR:
        suggestion = f"{count}x {known[best]}" if count else known[best]
        advice = f"write '{suggestion}' if you meant that,"
    return f"is not in the catalog; {advice} or leave --expect out to test the host's own claim."
