"""The signer's Ed25519 key, and public keys as C2SP signed notes spell them."""

import base64
import hashlib
import os
import re
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.files import read_bounded
from gpuwitness.core.home import home

KEY_NAME = "gpuwitness"
KEY_PATTERN = KEY_NAME + r"\+[0-9a-f]{8}\+[A-Za-z0-9+/]{44}"
_ED25519 = b"\x01"

KeySource = str | os.PathLike[str]
"""A public key as `gpuwitness key` prints it, or a file that holds one or more."""


def key_id(key: Ed25519PublicKey) -> bytes:
    return hashlib.sha256(KEY_NAME.encode() + b"\n" + _ED25519 + key.public_bytes_raw()).digest()[:4]


def format_key(key: Ed25519PublicKey) -> str:
    return f"{KEY_NAME}+{key_id(key).hex()}+{base64.b64encode(_ED25519 + key.public_bytes_raw()).decode()}"


def parse_key(text: str) -> Ed25519PublicKey:
    """Reads text that matches KEY_PATTERN. The id is a checksum, so a slip in copying raises ValueError."""
    key = Ed25519PublicKey.from_public_bytes(base64.b64decode(text.split("+", 2)[2])[1:])
    if format_key(key) != text:
        raise ValueError("the key does not match its id")
    return key


def key_path() -> Path:
    return home() / "signing-key.pem"


def signing_key() -> Ed25519PrivateKey:
    """This user's key, made on first use."""
    path = key_path()
    try:
        if not path.exists():
            _make_key(path)
        key = serialization.load_pem_private_key(read_bounded(path, limits.KEY_FILE_BYTES), password=None)
    except OSError as error:
        raise WitnessError(
            "bad-key",
            f"Cannot keep a signing key at {path} ({error.strerror}); "
            "set GPUWITNESS_HOME to a folder that you can write to.",
        ) from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, Ed25519PrivateKey):
        raise WitnessError(
            "bad-key",
            f"{path} is not an unencrypted Ed25519 key; restore it, or move it away to have a new one made.",
        )
    return key


def public_key() -> str:
    """What this user hands to readers."""
    return format_key(signing_key().public_key())


def own_keys() -> frozenset[str]:
    """This user's public key, if there is one that can be read. Reading a record makes none."""
    with suppress(OSError, WitnessError):
        if key_path().exists():
            return frozenset({public_key()})
    return frozenset()


def _make_key(path: Path) -> None:
    pem = Ed25519PrivateKey.generate().private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as draft:
        draft.write(pem)
        draft.flush()
        os.fsync(draft.fileno())
        # A link appears whole and replaces nothing, so of two first runs both use the winner's key.
        with suppress(FileExistsError):
            os.link(draft.name, path)


def trusted_keys(sources: KeySource | Iterable[KeySource]) -> frozenset[str]:
    listed = [sources] if isinstance(sources, str | os.PathLike) else sources
    return frozenset(key for source in listed for key in _keys_in(os.fspath(source)))


def _keys_in(source: str) -> list[str]:
    advice = "give --key the line that `gpuwitness key` prints on the signer's machine, or a file holding it"
    if "PRIVATE KEY" in source:
        raise WitnessError("bad-key", f"That is a private key, which stays with its owner; {advice}.")
    text, what = source, "That key"
    if not source.strip().startswith(KEY_NAME + "+") or os.path.isfile(source):  # noqa: PTH113 (never raises)
        text, what = _read_key_file(source, advice), f"A key in {source}"
    # A '#' starts a comment, so that commenting a key out withdraws trust in it.
    keys = re.findall(KEY_NAME + r"\+[\w+/]*", re.sub(r"#[^\r\n]*", "", text))
    if not keys:
        found = (
            "a private key, which stays with its owner" if "PRIVATE KEY" in text else "no public key in UTF-8"
        )
        raise WitnessError("bad-key", f"{source} holds {found}; {advice}.")
    for key in keys:
        with suppress(ValueError):
            if re.fullmatch(KEY_PATTERN, key) and parse_key(key):
                continue
        raise WitnessError("bad-key", f"{what} is cut short or mistyped; {advice}.")
    return keys


def _read_key_file(path: str, advice: str) -> str:
    try:
        return read_bounded(os.path.expanduser(path), limits.KEY_FILE_BYTES).decode(errors="replace")  # noqa: PTH111
    except OSError as error:
        raise WitnessError("bad-key", f"Cannot read the key '{path}' ({error.strerror}); {advice}.") from None
