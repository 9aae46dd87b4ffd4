"""Reads a target as people type or paste it. Nothing here starts a process."""

import getopt
import os
import re
import shlex
from pathlib import PurePath
from urllib.parse import unquote, urlsplit

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.text import printable


class Local(msgspec.Struct, frozen=True):
    @property
    def label(self) -> str:
        return "local"


class Simulated(msgspec.Struct, frozen=True):
    name: str

    @property
    def label(self) -> str:
        return printable(f"sim:{self.name}")


class Command(msgspec.Struct, frozen=True):
    prefix: tuple[str, ...]

    @property
    def label(self) -> str:
        """Arguments can hold tokens, so only the program is named."""
        return printable(f"exec:{PurePath(self.prefix[0]).name}")


class Ssh(msgspec.Struct, frozen=True):
    host: str
    user: str | None = None
    port: int | None = None
    options: tuple[str, ...] = ()
    terminal: bool = False

    @property
    def label(self) -> str:
        user = f"{self.user}@" if self.user else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"ssh://{user}{host}" + (f":{self.port}" if self.port else "")


Target = Local | Simulated | Command | Ssh

_FORMS = 'local, ssh://user@host:port, "ssh -p 2222 user@host" in quotes, exec:COMMAND or sim:NAME'
_SSH_FLAGS = "1246ab:c:e:fgi:kl:m:no:p:qstvxAB:CD:E:F:GI:J:KL:MNO:P:Q:R:S:TVw:W:XYy"
_SSH_KEPT = "46BCFIJSbcimo"  # How to reach the host and log in. The rest forward things or shape a session.
_SSH_NO_LOGIN = "GOQVWs"
# ssh hands host and user to a shell in ProxyCommand, so neither may look like an option or hold shell syntax.
_HOST = re.compile(r"[\w:][\w.:%-]*")
_USER = re.compile(r"\w[\w.@+:=/-]*")
_TYPESET = str.maketrans("\u2018\u2019\u201c\u201d\u2013", "''\"\"-", "\u200b\ufeff")


def parse_target(text: str) -> Target:
    """No message repeats the target, which can hold a secret."""
    if len(text) > limits.TARGET_CHARS or re.search("[\0\ud800-\udfff]", text):
        raise _bad(f"The target is too long or is not text; use {_FORMS}.")
    text = _as_typed(text)
    scheme, colon, rest = text.partition(":")
    scheme, rest = scheme.strip().lower() if colon else "", rest.strip()
    if text.lower() == "local":
        return Local()
    if scheme == "sim":
        if not rest:
            raise _bad("The target sim: names no simulated host; try sim:honest.")
        return Simulated(rest.lower())
    if scheme == "exec":
        return _command(_words(rest))
    if scheme == "ssh":
        return _ssh_command(_words(f"ssh://{rest.removeprefix('//')}"))
    words = _words(text)
    if words and PurePath(words[0]).name.lower() == "ssh":
        return _ssh_command(words[1:])
    if words and "@" in words[0] and "://" not in words[0]:
        return _ssh_command([f"ssh://{words[0]}", *words[1:]])
    raise _bad(f"The target is in no known form; use {_FORMS}.")


def is_target(text: str) -> bool:
    try:
        parse_target(text)
    except WitnessError:
        return False
    return True


def _bad(message: str) -> WitnessError:
    return WitnessError("bad-target", message)


def _as_typed(text: str) -> str:
    """Undoes what copying from a page or a terminal adds: prompts, wrapped lines, typeset quotes."""
    text = re.sub(r"\\\r?\n", " ", text.translate(_TYPESET))
    text = re.sub(r"\s", " ", text).strip()
    text = text.removeprefix("$ ").removeprefix("% ").removeprefix("# ").removesuffix(" $").strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "`'\"" and text[0] not in text[1:-1]:
        text = text[1:-1].strip()
    return text


def _words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError:
        raise _bad("The target has an unclosed quote or ends in a backslash; copy it again whole.") from None


def _expand_home(word: str) -> str:
    return os.path.expanduser(re.sub(r"^\$(HOME|\{HOME\})/", "~/", word))  # noqa: PTH111 (keeps "./")


def _command(words: list[str]) -> Command:
    if not words or not words[0]:
        raise _bad('The target exec: names no command; write one such as "exec:kubectl exec -i pod --".')
    if re.match(r"\w+=", words[0]):
        raise _bad("No shell reads an exec: command; to set a variable, write exec:env NAME=VALUE COMMAND.")
    return Command(tuple(_expand_home(word) for word in words))


def _ssh_command(words: list[str]) -> Ssh:
    try:
        # Like ssh, take options on both sides of the destination.
        flags, rest = getopt.getopt(words, _SSH_FLAGS)
        later_flags, command = getopt.getopt(rest[1:], _SSH_FLAGS)
    except getopt.GetoptError as error:
        flag = printable(error.opt, 20)
        raise _bad(f"The ssh option -{flag} is unknown or lacks its value; copy the command again.") from None
    if not rest:
        raise _bad("The ssh command names no host; add user@host, whose name cannot begin with a hyphen.")
    if command:
        raise _bad(
            "The ssh command has words after its host; remove them, or put exec: in front if they lead on "
            "to the cards, as in exec:ssh host docker exec -i box."
        )
    user, host, port = _destination(rest[0])
    # As in ssh, the first value given wins.
    settings = [*flags, ("-l", user), ("-p", port), *later_flags]
    user = next((value for flag, value in settings if flag == "-l" and value), "")
    port = next((value for flag, value in settings if flag == "-p" and value), "")
    if not _HOST.fullmatch(host) or (user and not _USER.fullmatch(user)):
        raise _bad(
            "The ssh host or user is empty, begins with a hyphen or holds a character that no name has; "
            "write it as in ssh://user@host:22."
        )
    if port and not (re.fullmatch(r"[0-9]{1,5}", port) and 0 < int(port) < 65536):
        raise _bad("The ssh port must be a number from 1 to 65535, as in ssh://user@host:22.")
    options = _login_options(flags + later_flags)
    terminal = any(flag == "-t" for flag, _ in settings)
    return Ssh(host, user or None, int(port) if port else None, options, terminal)


def _login_options(flags: list[tuple[str, str]]) -> tuple[str, ...]:
    options: list[str] = []
    for flag, value in flags:
        letter = flag[1]
        if letter in _SSH_NO_LOGIN:
            raise _bad(f"With {flag}, ssh opens no shell on the host; remove that option.")
        if letter == "J" and not re.fullmatch(r"[\w\[][\w.@+:%/\[\],-]*", value):
            raise _bad("The jump host after -J is not a host's name; write it as in -J user@host:22.")
        if letter in _SSH_KEPT:
            options += [flag, _expand_home(value)] if f"{letter}:" in _SSH_FLAGS else [flag]
    return tuple(options)


def _destination(word: str) -> tuple[str, str, str]:
    """User, host and port, each empty where it is not given."""
    user, _, place = word.rpartition("@")
    if word.lower().startswith("ssh://"):
        try:
            url = urlsplit(word)
        except ValueError:
            raise _bad("The ssh address cannot be read; write it as in ssh://user@host:22.") from None
        if url.password is not None:
            raise _bad("The ssh address holds a password, which is never used; remove it and log in by key.")
        if url.path.strip("/") or url.query or url.fragment:
            raise _bad("The ssh address goes on after its port; write it as in ssh://user@host:22.")
        user, place = unquote(url.username or ""), url.netloc.rpartition("@")[2]
    if match := re.fullmatch(r"\[(.*)\](?::(.*))?", place) or re.fullmatch(r"([^:]*):([^:]*)", place):
        return user, match[1], match[2] or ""
    return user, place, ""
