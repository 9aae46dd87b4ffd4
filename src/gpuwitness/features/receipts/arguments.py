"""A script's arguments as a receipt holds them: without secrets, and without the user's home path."""

import getpass
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from gpuwitness.core.errors import WitnessError

VARIABLE = "GPUWITNESS_SECRET_"
"""The prefix keeps a receipt from asking for any variable that its reader did not set for it."""
_HOME = "<home>"
_HIDDEN = re.compile(r"<secret:([A-Z0-9_]{1,80})>")

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET_NAME = re.compile(
    r"(token|secret|pass(word|wd|phrase)|(^|_)(pass|pwd|pw|pat|auth|sig|sas)|credentials?|authorization|bearer"
    r"|cookie|signature|webhook(_url)?|connection_string"
    r"|(api|access|secret|private|account|auth|licen[cs]e|wandb|openai|anthropic|comet|aws|hf|hub)_?key(_id)?"
    r"|^key)$"
)
# In a language model's options, most tokens are no secrets. Nor is a pass of anything.
_PLAIN_NAME = re.compile(
    r"(^|_)((pad|padding|eos|bos|unk|sep|cls|mask|stop|start|end|special|image|placeholder|initializer|class"
    r"|first|last|next|per|max|min|num|n|new)_?token|(single|one|two|multi|forward|backward|second)_pass)$"
)
# These words are common in plain options too, as in --text_key, so the value must also look drawn at random.
_DOUBTFUL_NAME = re.compile(
    r"(^|_)(keys?|tok|tokens?|secrets?|pass(word|code)s?|jwt|auth|creds?)(?!.*_(file|dir|path)$)(_|$)"
)
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{16}")
_SETTING = re.compile(r"[A-Za-z][\w.]{0,99}")
"""A name that comes before its value with no dashes, as in `--opts WANDB.API_KEY value`."""
_REPEATED_CHARS = 8
"""A shorter secret would be found in other arguments by chance."""
_NO_SECRET = re.compile(r"|true|false|none|null|yes|no|[0-9]{1,2}", re.IGNORECASE)
_NAME = r"[\w.-]{1,100}"
_START = r"(?<![\w.-])"
_OPTION = re.compile(rf"--?{_NAME}")
_ASSIGNMENT = re.compile(rf"([+~]{{0,2}}{_NAME})=(.*)", re.DOTALL)
# Inside an argument, such as a URL, JSON, a header or a command. Each is linear in a hostile one's length.
_NAMED = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"""{_START}({_NAME})["']?\ ?[:=]\ ?["'](?=([^"']{{1,8000}}))""",
        rf"""{_START}({_NAME})(?:=|:\ ?)(?:(?:bearer|basic|token)\ )?(?=([^\s&,;"'{{}}]{{1,500}}))""",
        rf"""{_START}(--{_NAME})\ (?=([^\s"'-][^\s"']{{0,500}}))""",
    )
]
_IN_URL = re.compile(r"://(?:[^/\s:]{0,200}:(?!\d{1,5}/)([^\s]{1,2000})|([\w.%-]{20,2000}))@")
_KNOWN_SHAPE = re.compile(
    r"(?<![A-Za-z0-9])(hf_[A-Za-z0-9]{30,}|sk-[\w-]{30,}|gh[pousr]_\w{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|xox[abp]-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}|AIza[\w-]{35}|wandb_v1_\w{30,}"
    r"|eyJ[\w-]{10,2000}\.eyJ[\w-]{10,8000}\.[\w-]{10,}"
    r"|(?<=hooks\.slack\.com/services/)[\w/]{20,}|(?<=discord\.com/api/webhooks/)[\w/-]{20,})"
)


def _secret_name(option: str, value: str) -> str | None:
    name = "_".join(_WORD.findall(option)).lower()
    secret = _SECRET_NAME.search(name) or (_DOUBTFUL_NAME.search(name) and _RANDOM.search(value))
    return name[-60:].upper() if secret and not _PLAIN_NAME.search(name) else None


def _places(before: str, argument: str) -> Iterator[tuple[int, int, str]]:
    """Where each secret begins and ends, and a name for it."""
    named = _OPTION.fullmatch(before) or (_SETTING.fullmatch(before) and _RANDOM.search(argument))
    if named and not argument.startswith("--") and (name := _secret_name(before, argument)):
        yield 0, len(argument), name
    if (match := _ASSIGNMENT.fullmatch(argument)) and (name := _secret_name(match[1], match[2])):
        yield *match.span(2), name
    for match in _IN_URL.finditer(argument):
        yield *match.span(match.lastindex or 0), "PASSWORD"
    for pattern in _NAMED:
        for match in pattern.finditer(argument):
            if (name := _secret_name(match[1], match[2])) and not argument.endswith("://", 0, match.start()):
                yield *match.span(2), name
    for match in _KNOWN_SHAPE.finditer(argument):
        yield *match.span(), "TOKEN"


def without_home(text: str) -> str:
    home = os.path.expanduser("~").rstrip("/")  # noqa: PTH111  # It never raises.
    for form in filter(None, (home, home and os.path.realpath(home).rstrip("/"))):
        text = re.sub(rf"(?<![\w.>-]){re.escape(form)}(?![\w.-])", _HOME, text)
    return text


def split(arguments: Sequence[str]) -> tuple[tuple[str, ...], dict[str, str]]:
    """The arguments with `<secret:NAME>` and `<home>` in them, and each secret by its name."""
    public: list[str] = []
    secrets: dict[str, str] = {}
    for before, argument in zip(["", *arguments], arguments, strict=False):
        parts, at = [], 0
        for begin, end, name in sorted(_places(before, argument), key=lambda each: (each[0], -each[1])):
            value = argument[begin:end]
            hidden = "<secret:" in argument[max(begin - len("<secret:"), 0) : end]
            if begin < at or hidden or _NO_SECRET.fullmatch(value):
                continue
            if secrets.setdefault(name, value) != value:
                name = f"{name}_{len(secrets) + 1}"
                secrets[name] = value
            parts += [argument[at:begin], f"<secret:{name}>"]
            at = end
        public.append("".join([*parts, argument[at:]]))
    return tuple(without_home(_without_repeats(each, secrets)) for each in public), secrets


def _without_repeats(argument: str, secrets: Mapping[str, str]) -> str:
    """A secret may stand again where nothing marks it as one."""
    names = {value: name for name, value in secrets.items() if len(value) >= _REPEATED_CHARS}
    either = "|".join([_HIDDEN.pattern, *map(re.escape, sorted(names, key=len, reverse=True))])
    return re.sub(either, lambda match: match[0] if match[1] else f"<secret:{names[match[0]]}>", argument)


def hidden_in(arguments: Sequence[str]) -> list[str]:
    """The names of the secrets that were left out."""
    return [*dict.fromkeys(name for argument in arguments for name in _HIDDEN.findall(argument))]


def restored(arguments: Sequence[str]) -> tuple[str, ...]:
    """With this user's home, and each secret from the environment, or else from the terminal."""
    names = hidden_in(arguments)
    given = {name: os.environ[VARIABLE + name] for name in names if VARIABLE + name in os.environ}
    missing = [name for name in names if name not in given]
    if missing and not (sys.stdin and sys.stdin.isatty()):
        variables = ", ".join(VARIABLE + name for name in missing[:10])
        message = f"The receipt leaves secrets out of the script's arguments; give your own in {variables}."
        raise WitnessError("missing-secret", message)
    try:
        given |= {name: getpass.getpass(f"The script's {name}: ") for name in missing}
    except EOFError:
        raise WitnessError(
            "missing-secret", "The script's arguments need a secret; none was given."
        ) from None
    homed = (each.replace(_HOME, str(Path.home())) if _HOME in each else each for each in arguments)
    return tuple(_HIDDEN.sub(lambda match: given[match[1]], each) for each in homed)


def scrubbed(text: str, secrets: Mapping[str, str]) -> str:
    for name, value in sorted(secrets.items(), key=lambda item: -len(item[1])):
        text = text.replace(value, f"<secret:{name}>")
    return text
