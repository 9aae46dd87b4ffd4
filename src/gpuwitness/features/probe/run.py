"""Runs a probe: puts recovery's questions to a host's first card, and writes the record and the profile."""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path

import msgspec

from gpuwitness.arithmetic.profile_file import encode_profile
from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.files import write_whole
from gpuwitness.core.policy import Policy
from gpuwitness.core.progress import Progress, silent
from gpuwitness.core.text import printable
from gpuwitness.evidence.entries import Entry
from gpuwitness.evidence.journal import Journal
from gpuwitness.features.probe import wire
from gpuwitness.features.probe.black_box import Declined, Floats, Job
from gpuwitness.features.probe.kind import PROBE, ProbeResult, Request, decide
from gpuwitness.features.probe.recover import CALLS, ROUND_TRIPS, Calls, recover
from gpuwitness.hosts.inventory import take_inventory
from gpuwitness.hosts.session import VERIFIER_CODES, Refused, Session, connect

STEPS = ROUND_TRIPS + 2


def probe(
    target: str = "local",
    *,
    out: str | os.PathLike[str] | None = None,
    python: str | None = None,
    simulate: str | None = None,
    progress: Progress = silent,
) -> ProbeResult:
    """Recovers how a host's first card adds, and writes a signed record with a profile file beside it."""
    progress("Reaching the host", 0, STEPS)
    with connect(target, python=python, simulate=simulate) as session:
        return run_probe(session, out=out, progress=progress)


def run_probe(
    session: Session,
    *,
    out: str | os.PathLike[str] | None = None,
    calls: Calls = CALLS,
    progress: Progress = silent,
) -> ProbeResult:
    """Closes the session as soon as the host's part is done."""
    seed = secrets.token_bytes(32)
    with Journal(out, PROBE, simulated=session.simulated) as journal:
        # A link, even a broken one, could lead the write elsewhere.
        if os.path.lexists(path := Path(f"{str(journal.path).removesuffix('.gwr')}.profile.json")):
            raise WitnessError(
                "profile-exists", f"{path} exists already; move it, or name another record with --out."
            )
        progress("Starting the card", 1, STEPS)
        journal.observe("inventory", take_inventory(session))
        request = journal.observe("request", Request(target=session.target, seed=seed.hex(), calls=calls))
        box = _HostBox(session, journal, progress)
        recover(box, seed, calls)
        session.close()
        progress("Working out the profile from the record", STEPS - 1, STEPS)
        recovery = journal.reduce("recovery/1", [request, *box.answers])
        for place, outcome in enumerate(recovery.value):
            if outcome["parameters"]:
                journal.claim(f"{outcome['call']['format']} design", recovery, place, "parameters")
        result = msgspec.structs.replace(decide(journal, Policy()), record=str(journal.path))
    if result.profile is None:
        return result
    try:
        write_whole(path, [encode_profile(result.profile)], replace=False)
    except WitnessError as error:
        raise WitnessError(
            "unwritable",
            f"{error.message} `gpuwitness verify {journal.path} --json` prints the profile under `profile`.",
        ) from None
    return msgspec.structs.replace(result, profile_file=str(path))


class _HostBox:
    """Records each answer, and asks no more of a card that has stopped answering."""

    def __init__(self, session: Session, journal: Journal, progress: Progress) -> None:
        self._session = session
        self._journal = journal
        self._progress = progress
        self._silence: Refused | None = None
        self.answers: list[Entry] = []

    def __call__(self, jobs: Sequence[Job]) -> list[Floats | Declined]:
        self._progress("Multiplying test matrices", 1 + len(self.answers), STEPS)
        args, inputs = wire.request(jobs)
        reply = (
            self._silence
            or self._session.ask(
                "probe.multiply",
                {0: args},
                wire.Answers,
                timeout_s=limits.PREPARE_S,
                max_body_bytes=wire.output_bytes(jobs),
                bodies={0: inputs},
            ).replies[0]
        )
        if isinstance(reply, Refused):
            self._silence = reply if reply.code in VERIFIER_CODES else None
            declined, body = [Declined(reply.code, reply.message)] * len(jobs), b""
            answers = wire.Answers(tuple(declined))
        else:
            said = reply.value.declined
            tamed = (each and Declined(printable(each.code), printable(each.message)) for each in said)
            answers, body = wire.Answers(tuple(tamed)), reply.body
        self.answers.append(self._journal.observe("answers", answers, blobs=[body]))
        return wire.outputs(jobs, answers, body)
