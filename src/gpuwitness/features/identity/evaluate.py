"""`cards evaluate`: the matcher on labelled readings. Its thresholds are not fitted here.

Intervals are Clopper and Pearson's, and those over readings treat one card's as independent. Capacity is
Daugman's count of independent bits. A false match is a reading that scores as the same as any other card.
"""

import io
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import counted, printable
from gpuwitness.core.verdict import Finding, Result, Verdict, verdict_of
from gpuwitness.features.identity import matching, population, statistics
from gpuwitness.features.identity.new_file import write_new
from gpuwitness.features.identity.outcomes import outcome_of
from gpuwitness.features.identity.population import Labelled
from gpuwitness.features.identity.reading import READOUTS, Reading
from gpuwitness.features.identity.statistics import Array

# What the project asks of itself.
_CARDS, _OF_ONE_MODEL, _ACCURACY, _AUC, _NEW = 12, 8, 0.99, 0.995, 0.9


class Readout(msgspec.Struct, frozen=True):
    nearest_right: float
    """The share of readings whose nearest other reading is of the same card."""
    auc: float
    equal_error_rate: float


class Evaluation(Result, frozen=True, kw_only=True):
    """A figure is None where nothing could be scored. Intervals are at 95%."""

    cards: int = 0
    readings: int = 0
    accuracy: float | None = None
    """The share of readings that get *same card*, and the right one, with their card's others enrolled."""
    accuracy_interval: tuple[float, float] | None = None
    new_card_rate: float | None = None
    """The share that get *new card* with their card left out."""
    new_card_interval: tuple[float, float] | None = None
    false_matches: int | None = None
    """Readings that would get *same card* if some other card alone were enrolled."""
    false_match_bound: float | None = None
    """An upper bound on the share of cards that have any such reading."""
    auc: float | None = None
    equal_error_rate: float | None = None
    permutation_p: float | None = None
    capacity_bits: dict[str, float | None] = msgspec.field(default_factory=dict)
    readouts: dict[str, Readout] = msgspec.field(default_factory=dict)


class _Scored(msgspec.Struct):
    """One series, with its readings in the order of their cards."""

    model: str
    cards: Array
    scores: dict[str, Array]
    """For each readout and for `fused`, by reading and reading."""
    right: Array
    new: Array
    false: Array
    capacity_bits: float | None
    later: list[tuple[str, bool]]
    """For each reading from after its card's first day: the card, and whether that day's alone find it."""


def evaluate_files(paths: Sequence[Path], simulated: bool, picture: Path | None = None) -> Evaluation:
    if paths:
        return evaluate((each for path in paths for each in population.read_file(path)), picture)
    return evaluate(population.reference(simulated), picture)


def evaluate(labelled: Iterable[Labelled], picture: Path | None = None) -> Evaluation:
    distinct: dict[tuple[str, str], Reading] = {}
    for each in labelled:
        distinct[each.card, each.reading.id] = each.reading
        if len(distinct) > limits.EVALUATED_READINGS:
            raise WitnessError(
                "too-large", f"At most {limits.EVALUATED_READINGS} readings are scored at once; give fewer."
            )
    findings, scored = [], []
    if flawed := sum(bool(matching.flaw(reading)) for reading in distinct.values()):
        findings.append(
            Finding(
                "left-out",
                f"Left out {counted(flawed, 'reading')} of busy cards or other versions of the probe.",
            )
        )
    for alike in matching.by_series(distinct):
        counts = Counter(card for card, _ in alike)
        repeated = sorted(key for key in alike if counts[key[0]] > 1)
        cards = np.array([card for card, _ in repeated])
        if series := _score([alike[key] for key in repeated], cards):
            scored.append(series)
        else:
            message = (
                f"Scoring '{_title(next(iter(alike.values())))}' needs {matching.FEWEST_CARDS} "
                f"different cards, each read twice or more; "
                f"{len(set(cards))} of the {len(counts)} here had that."
            )
            findings.append(Finding("left-out", message))
    if scored:
        findings.append(_across_days(scored))
    if picture and scored:
        _draw(scored, picture)
    elif picture:
        findings.append(Finding("no-picture", "Nothing could be scored, so no picture was drawn."))
    result = _figures(scored) if scored else Evaluation(verdict=Verdict.PASS)
    findings = [*_judge(result, _counts(scored), bool(distinct)), *findings]
    simulated = any(reading.simulated for reading in distinct.values())
    return replace(result, verdict=verdict_of(findings), findings=tuple(findings), simulated=simulated)


def _counts(scored: list[_Scored]) -> list[int]:
    return [len(set(each.cards)) for each in scored]


def _are_enough(counts: list[int]) -> bool:
    return sum(counts) >= _CARDS and max(counts) >= _OF_ONE_MODEL


def _score(readings: list[Reading], cards: Array) -> _Scored | None:
    if len(set(cards)) < matching.FEWEST_CARDS:
        return None
    traits = np.stack([reading.traits() for reading in readings])
    names, firsts = np.unique(cards, return_index=True)
    enrolled = np.stack([traits[cards == card].mean(0) for card in names])
    like = readings[0]
    scores = np.empty((len(READOUTS), len(traits), len(traits)), np.float32)
    (right, new, false), later = np.zeros((3, len(traits)), bool), []
    days = np.array([reading.taken[: len("YYYY-MM-DD")] for reading in readings])
    for card in names:
        others, rows = enrolled[names != card], np.flatnonzero(cards == card)
        # As in `identify`, the card in hand is counted only where the others are too few.
        scale = matching.scale_of([*others], like) or matching.scale_of([*others, traits[rows[0]]], like)
        # With no scale some of them read as one, which must be counted, not left out.
        scale = scale or matching.fixed_scale(like, len(others))
        scores[:, rows] = scale.scores(traits[rows], traits)
        first_day = rows[days[rows] == min(days[rows])]
        for row in rows:
            usable = not matching.obstacle(readings[row], scale)
            second, best = np.sort(scale.fused(traits[row, None], others)[0])[-2:]
            if row not in first_day:
                later.append((card, usable and _is_found(scale, traits[row], traits[first_day], best)))
            if not usable:
                continue
            right[row] = _is_found(scale, traits[row], traits[rows[rows != row]], best)
            new[row] = outcome_of(best, second) == "new-card"
            false[row] = best >= matching.SAME
    named = dict(zip(READOUTS, scores, strict=True), fused=scores.mean(0))
    bits = statistics.capacity_bits(traits[firsts])
    return _Scored(_title(like), cards, named, right, new, false, bits, later)


def _title(like: Reading) -> str:
    return printable(f"{like.model}, {like.sms} SMs")


def _is_found(scale: matching.Scale, traits: Array, enrolled: Array, best_other: float) -> bool:
    own = scale.fused(traits[None], enrolled.mean(0)[None]).item()
    return bool(own > best_other and outcome_of(own, best_other) == "same-card")


def _across_days(scored: list[_Scored]) -> Finding:
    if not (later := [found for each in scored for _, found in each.later]):
        return Finding("one-day", "No card was read on two days, so nothing shows that a reading lasts.")
    cards = sum(len(dict(each.later)) for each in scored)
    return Finding(
        "two-days",
        f"Cards read on two days or more: {cards}. With only the first day enrolled, "
        f"{sum(later)} of {len(later)} later readings get the same card.",
    )


def _figures(scored: list[_Scored]) -> Evaluation:
    cards, readings = sum(_counts(scored)), sum(len(each.cards) for each in scored)
    right = sum(int(each.right.sum()) for each in scored)
    new = sum(int(each.new.sum()) for each in scored)
    mistaken = [card for each in scored for card in each.cards[each.false]]
    readouts = {name: _readout(scored, name) for name in (*READOUTS, "fused")}
    return Evaluation(
        verdict=Verdict.PASS,
        cards=cards,
        readings=readings,
        accuracy=right / readings,
        accuracy_interval=statistics.interval(right, readings),
        new_card_rate=new / readings,
        new_card_interval=statistics.interval(new, readings),
        false_matches=len(mistaken),
        false_match_bound=statistics.interval(len(set(mistaken)), cards, tail=0.05)[1],
        auc=readouts["fused"].auc,
        equal_error_rate=readouts["fused"].equal_error_rate,
        permutation_p=statistics.permutation_p([_neighbours(each) for each in scored]),
        capacity_bits={each.model: each.capacity_bits for each in scored},
        readouts=readouts,
    )


def _neighbours(series: _Scored) -> tuple[Array, Array]:
    """The readings' cards as numbers, and each one's nearest among them."""
    labels = np.unique(series.cards, return_inverse=True)[1]
    return labels, statistics.nearest(series.scores["fused"])


def _readout(scored: list[_Scored], name: str) -> Readout:
    genuine, impostor, hits = [], [], []
    for each in scored:
        same, scores = each.cards[:, None] == each.cards, each.scores[name]
        genuine.append(scores[same & ~np.eye(len(same), dtype=bool)])
        impostor.append(scores[~same])
        hits.append(each.cards == each.cards[statistics.nearest(scores)])
    pairs = np.concatenate(genuine), np.concatenate(impostor)
    return Readout(
        float(np.concatenate(hits).mean()), statistics.auc(*pairs), statistics.equal_error_rate(*pairs)
    )


def _judge(result: Evaluation, counts: list[int], any_readings: bool) -> Iterator[Finding]:
    if not _are_enough(counts):
        has = (
            f"{result.cards} could be scored, {max(counts, default=0)} of one model"
            if any_readings
            else "there are no readings, so no accuracy is known for this probe"
        )
        message = (
            f"A verdict needs {_CARDS} cards, {_OF_ONE_MODEL} of one model, each read twice or more; {has}."
        )
        yield Finding("too-few-cards", message, Verdict.INCONCLUSIVE)
    for what, figure, least in (
        ("accuracy", result.accuracy, _ACCURACY),
        ("AUC", result.auc, _AUC),
        ("share of unenrolled cards' readings called new", result.new_card_rate, _NEW),
    ):
        if figure is not None and figure < least:
            yield Finding("below-target", f"The {what} is {figure:.4f}, under {least}.", Verdict.DEGRADED)
    if result.false_matches:
        message = f"{counted(result.false_matches, 'reading')} matched the wrong card."
        yield Finding("false-match", message, Verdict.DEGRADED)


def _draw(scored: list[_Scored], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise WitnessError("no-plots", "A picture needs matplotlib: `pip install matplotlib`.") from None
    figure = Figure((6 * len(scored), 5), layout="constrained")
    for axes, each in zip(figure.subplots(1, len(scored), squeeze=False)[0], scored, strict=True):
        figure.colorbar(axes.imshow(each.scores["fused"], vmin=0, vmax=1), label="Combined score")
        axes.set_title(each.model, parse_math=False)
        axes.set(xlabel="Reading, in the order of cards", ylabel="Reading")
    picture = io.BytesIO()
    try:
        figure.savefig(picture, format=path.suffix[1:] or "png")
    except ValueError as error:
        raise WitnessError(
            "unwritable", f"Cannot write the picture {path}: {printable(str(error))}."
        ) from None
    write_new(path, [picture.getvalue()])
