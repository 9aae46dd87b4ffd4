"""A small kind of record, and the tools with which tests take records apart and sign them anew."""

import json
import zipfile
from pathlib import Path

import msgspec

from gpuwitness.core.verdict import Finding, Label, Result, Verdict, verdict_of
from gpuwitness.evidence import checkpoint, keys
from gpuwitness.evidence.entries import NO_ENTRY, canonical, decode
from gpuwitness.evidence.journal import Journal
from gpuwitness.evidence.kinds import Kind

SAMPLES = Path(__file__).parent / "samples"


class Timing(msgspec.Struct):
    elapsed_ns: int


def total(log, parents, params):
    (answer,) = parents
    return {"sum": sum(log.blob(answer.blobs[0]))}


def rate(log, parents, params):
    work, timing = parents
    return {"share": work.value["sum"] * params["scale"] / timing.read(Timing).elapsed_ns}


def decide(log, policy):
    shares = (entry.value["share"] for entry in log.entries("rate"))
    slow = min(shares) < policy.measured_rate
    findings = (Finding("slow", "Too slow.", Verdict.DEGRADED),) if slow else ()
    return Result(verdict=verdict_of(findings), findings=findings)


KIND = Kind(
    "toy",
    {"said": Label.REPORTED, "timing": Label.WITNESSED, "answer": Label.RECOMPUTED},
    {"total": total, "rate": rate},
    decide,
)


def write(path, *, simulated=False):
    """Ten lines: opening, said, answer, timing, total, rate, three claims, closing."""
    with Journal(path, KIND, simulated=simulated) as journal:
        said = journal.observe("said", {"name": "Card \N{GREEK SMALL LETTER PI}", "seed": 2**64 - 1})
        answer = journal.observe("answer", None, blobs=[bytes([40, 50])])
        timing = journal.observe("timing", Timing(1000), parents=[answer])
        work = journal.reduce("total", [answer])
        share = journal.reduce("rate", [work, timing], {"scale": 10})
        journal.claim("name", said, "name")
        journal.claim("sum", work, "sum")
        journal.claim("share", share, "share")
    return path


def unpack(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def pack(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def forge(source, path, edit, key=None):
    """What a dishonest signer can do: edit the entries, then mend every hash and the signature."""
    members = unpack(source)
    lines = members["log.jsonl"].splitlines()
    entries = [{**json.loads(line), "was": decode(line, 0).hash} for line in lines]
    edit(entries)
    chain, renamed, log = checkpoint.Chain(), {}, b""
    for fields in entries:
        was = fields.pop("was", NO_ENTRY)
        respell = fields.pop("respell", bytes)
        parents = [renamed.get(parent, parent) for parent in fields["parents"]]
        line = respell(canonical({**fields, "previous": chain.last, "parents": parents}))
        chain.add(decode(line, chain.size + 1))
        renamed[was] = chain.last
        log += line + b"\n"
    note = checkpoint.sign(chain.head(), key or keys.signing_key())
    return pack(path, {**members, "log.jsonl": log, "checkpoint": note})
