"""A record's claims in other people's formats: an in-toto statement in a DSSE envelope, a C2SP tlog-proof."""

import base64
from collections.abc import Mapping
from contextlib import closing

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable
from gpuwitness.evidence import keys, merkle
from gpuwitness.evidence.archive import Archive
from gpuwitness.evidence.entries import Entry, Line, canonical
from gpuwitness.evidence.record import Record

PREDICATE_TYPE = "urn:gpuwitness:verification:v1"
_PAYLOAD_TYPE = "application/vnd.in-toto+json"
_PROOF_HEADER = b"c2sp.org/tlog-proof@v1"
_NAMES_SHOWN = 8


class _Envelope(msgspec.Struct, frozen=True):
    payload: bytes


class _Statement(msgspec.Struct, frozen=True, rename="camel"):
    predicate_type: str


def attestation(name: str, sha256: str, predicate: Mapping[str, object], key: Ed25519PrivateKey) -> bytes:
    """One line, as in-toto's bundles hold it. Its subject is the record's file."""
    payload = canonical(
        {
            "_type": "https://in-toto.io/Statement/v1",
            "subject": [{"name": name, "digest": {"sha256": sha256}}],
            "predicateType": PREDICATE_TYPE,
            "predicate": predicate,
        }
    )
    signature = key.sign(pre_authentication(_PAYLOAD_TYPE, payload))
    signatures = [{"keyid": keys.format_key(key.public_key()), "sig": signature}]
    return canonical({"payloadType": _PAYLOAD_TYPE, "payload": payload, "signatures": signatures}) + b"\n"


def is_attestation(data: bytes) -> bool:
    """One of ours and nothing else: a bundle can hold other tools' statements on further lines."""
    try:
        payload = msgspec.json.decode(data, type=_Envelope).payload
        return msgspec.json.decode(payload, type=_Statement).predicate_type == PREDICATE_TYPE
    except (msgspec.DecodeError, ValueError, RecursionError):
        return False


def pre_authentication(payload_type: str, payload: bytes) -> bytes:
    """What DSSE signs. No checkpoint starts so, which lets one key sign both."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def inclusion_proof(record: Record, wanted: str) -> bytes:
    """`extra` holds the opening's line, which says whether the run was simulated, and then the claim's."""
    claim = _find_claim(record, wanted)
    leaves = [bytes.fromhex(entry.hash) for entry in record.entries()]
    path = merkle.prove_inclusion(leaves, claim.position - 1)
    extra = _line(next(record.entries())) + _line(claim)
    head = [
        _PROOF_HEADER,
        b"extra " + base64.b64encode(extra),
        b"index %d" % (claim.position - 1),
    ]
    return b"\n".join([*head, *map(base64.b64encode, path), b"", checkpoint_of(record)])


def is_inclusion_proof(data: bytes) -> bool:
    return data.startswith(_PROOF_HEADER) and b"\n\ngpuwitness/" in data


def checkpoint_of(record: Record) -> bytes:
    with closing(Archive(record.path)) as archive:
        return archive.checkpoint()


def _line(entry: Entry) -> bytes:
    return canonical(Line(*(getattr(entry, field) for field in Line.__struct_fields__))) + b"\n"


def _find_claim(record: Record, wanted: str) -> Entry:
    """By its name, or by its line where names repeat."""
    claims = {entry.position: entry for entry in record.entries() if entry.role == "claim"}
    plain = _plain(wanted)
    found = [claim for line, claim in claims.items() if plain == str(line)]
    found = found or [claim for claim in claims.values() if plain == _plain(claim.name)]
    if len(found) == 1:
        return found[0]
    listed = [f"'{printable(claim.name)}' (line {claim.position})" for claim in found or claims.values()]
    choice = ", ".join(listed[:_NAMES_SHOWN]) + ", ..." * (len(listed) > _NAMES_SHOWN)
    advice = f"give a name or a line's number: {choice}" if listed else "it has no claims at all"
    count = f"{len(found)} claims" if found else "no claim"
    raise WitnessError("bad-claim", f"The record has {count} named '{printable(wanted)}'; {advice}.")


def _plain(name: str) -> str:
    return " ".join(name.casefold().split())
