"""One host's check, as a fleet runs it."""

import hashlib
import hmac
from collections.abc import Callable, Sequence
from pathlib import Path

import msgspec

from gpuwitness import catalog
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.home import without_home
from gpuwitness.core.verdict import Finding, Verdict
from gpuwitness.evidence import keys
from gpuwitness.features.check.results import CheckResult
from gpuwitness.features.check.run import run_check
from gpuwitness.features.fleet.folder import Settings
from gpuwitness.features.fleet.jobs import Pulse
from gpuwitness.features.fleet.listings import Listing
from gpuwitness.features.fleet.results import Outcome
from gpuwitness.hosts.session import Session, connect
from gpuwitness.hosts.targets import parse_target

# This machine's trouble, which every later host would meet too. A host can send any code but not the cause.
_OURS = {"unwritable", "no-room", "bad-key"}


class Visitor(msgspec.Struct, frozen=True):
    folder: Path
    settings: Settings
    python: str | None

    def blank(self, host: str, listing: Listing) -> Outcome:
        return Outcome(
            id=host,
            name=listing.name,
            target=listing.label,
            expect=listing.expected.text if listing.expected else None,
            simulated=listing.simulated or self.settings.simulate is not None,
        )

    def connect(self, host: str, listing: Listing) -> Session:
        def own_machine(name: str) -> str:
            """Or every simulated host would have the same die."""
            return name if "@" in name else f"{name}@{hashlib.sha256(host.encode()).hexdigest()[:12]}"

        if listing.simulated:
            return connect(own_machine(listing.label))
        simulate = self.settings.simulate and own_machine(self.settings.simulate)
        return connect(listing.target, python=self.python, simulate=simulate)

    def check(
        self,
        session: Session,
        places: Sequence[str],
        expected: catalog.Expectation | None,
        record: str,
        pulse: Pulse,
    ) -> CheckResult:
        def progress(task: str, done: int, total: int) -> None:
            if done == total - 1:  # The last step is the CPU's recomputation.
                pulse.relax()

        policy, quick = self.settings.policy, self.settings.quick
        return run_check(
            session,
            expected,
            policy,
            quick=quick,
            out=self.folder / record,
            listings=places,
            stall_s=stall_of(session, pulse),
            progress=progress,
        )

    def visit(self, host: str, listing: Listing, pulse: Pulse) -> Outcome:
        record = record_of(host)
        try:
            with self.connect(host, listing) as session:
                result = self.check(session, [place_of(listing, session)], listing.expected, record, pulse)
        except WitnessError as error:
            return self.blank(host, listing).with_findings(hosts_fault(error))
        outcome = msgspec.structs.replace(
            self.blank(host, listing),
            cards=result.cards,
            record=record,
            stall_s=round(pulse.stall_s(), 4),
        )
        return outcome.with_findings(*result.findings)


def place_of(listing: Listing, session: Session) -> str:
    """Under what its cards are remembered. Only its arguments tell one exec: host from another."""
    if not session.target.startswith("exec:"):
        return session.target
    # They can hold a secret, which a plain hash would let a reader of the database guess at.
    whole = msgspec.json.encode(parse_target(listing.target))
    return "exec:" + hmac.digest(keys.signing_key().private_bytes_raw(), whole, "sha256").hex()


def record_of(host: str) -> str:
    return f"records/{host}.gwr"


def hosts_fault(error: WitnessError) -> Finding:
    """Raises the error again if it is this machine's."""
    if error.code in _OURS and error.__context__ is not None:
        raise error
    return Finding(error.code, without_home(error.message), Verdict.ERROR)


def stall_of(session: Session, pulse: Pulse) -> Callable[[], float] | None:
    """A modelled clock cannot stall."""
    return None if session.simulated else pulse.stall_s
