"""Has the kernel refuse any write that goes round the view, such as a static program's."""

import ctypes
import json
import os
import platform
import stat
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from gpuwitness.core.errors import WitnessError

_libc = ctypes.CDLL(None, use_errno=True)

# From linux/landlock.h. The calls have these numbers on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _REMOVE_AND_MAKE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
# From linux/prctl.h, linux/seccomp.h and linux/filter.h.
_NO_NEW_PRIVILEGES, _SET_SECCOMP, _FILTER = 38, 22, 2
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_ALLOW, _DENY = 0x7FFF0000, 0x50000 | 13
_NUMBER, _CALLER_LOW, _CALLER_HIGH, _ARGUMENTS = 0, 8, 12, 16
# The calls that remove, rename or truncate, with openat2; and those that open, with the place of their flags.
_CALLS = {
    "x86_64": ((76, 82, 84, 85, 87, 263, 264, 316, 437), {2: 1, 257: 2}),
    "aarch64": ((35, 38, 45, 276, 437), {56: 2}),
}


def confine(folders: Sequence[str]) -> None:
    """Binds this thread, and every thread and process that it starts."""
    if not (_sandbox(folders) if sys.platform == "darwin" else landlock(folders) or only_through_libc()):
        raise WitnessError(
            "no-protection",
            "The script was not run, since this system cannot keep it from changing your files. "
            "That needs Linux with Landlock or seccomp, or macOS outside any other sandbox.",
        )


def _call(function: str, *arguments: int | bytes | None) -> int:
    return int(getattr(_libc, function)(*(ctypes.c_long(x) if isinstance(x, int) else x for x in arguments)))


def landlock(folders: Sequence[str]) -> bool:
    version = _call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    if version < 1:
        return False
    of_files = _WRITE_FILE | _TRUNCATE * (version >= 3)
    every = of_files | _REMOVE_AND_MAKE | _REFER * (version >= 2)
    # Shared memory and semaphores are made inside the C library, in /dev/shm.
    rules = dict.fromkeys(("/dev", "/proc"), of_files) | dict.fromkeys(("/dev/shm", *folders), every)
    # A script may open /dev/stderr, and that may be a file.
    for output in ("/proc/self/fd/1", "/proc/self/fd/2"):
        with suppress(OSError):
            rules |= {output: of_files} if stat.S_ISREG(Path(output).stat().st_mode) else {}
    ruleset = _call("syscall", _CREATE_RULESET, struct.pack("Q", every), 8, 0)
    for path, rights in rules.items():
        with suppress(FileNotFoundError):
            place = os.open(path, getattr(os, "O_PATH"))  # noqa: B009  # Only Linux has it.
            _call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
            os.close(place)
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    bound = _call("syscall", _RESTRICT_SELF, ruleset, 0) == 0
    with suppress(OSError):
        os.close(ruleset)
    return bound


def only_through_libc() -> bool:
    """For a kernel without Landlock. seccomp cannot read a path, but it can tell where a call comes from.

    Calls that change a file are let through only from this process's C library, in front of which the view
    stands. Forked children share that library. Any other program can make new files, and change none.
    """
    if platform.machine() not in _CALLS:
        return False
    changing, opening = _CALLS[platform.machine()]
    inside = ctypes.cast(_libc.getpid, ctypes.c_void_p).value or 0
    spans = ([int(end, 16) for end in line.split()[0].split("-")] for line in _mappings())
    low, high = next((low, high - 1) for low, high in spans if low <= inside < high)
    program: list[tuple[int, int, int, int]] = []
    # One test for each 4 GiB that the library lies in, since the filter's numbers have 32 bits.
    for upper in range(low >> 32, (high >> 32) + 1):
        first, last = max(low, upper << 32), min(high, (upper << 32) + 0xFFFFFFFE)
        program += [(_LOAD, 0, 0, _CALLER_HIGH), (_IF_EQUAL, 0, 4, upper), (_LOAD, 0, 0, _CALLER_LOW)]
        program += [(_IF_AT_LEAST, 0, 2, first % 2**32), (_IF_AT_LEAST, 1, 0, last % 2**32 + 1)]
        program += [(_RETURN, 0, 0, _ALLOW)]
    program += [(_LOAD, 0, 0, _NUMBER)]
    for number in changing:
        program += [(_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _DENY)]
    for number, place in opening.items():
        program += [(_IF_EQUAL, 0, 6, number), (_LOAD, 0, 0, _ARGUMENTS + 8 * place)]
        program += [(_IF_ANY_BIT, 0, 1, os.O_EXCL), (_IF_ANY_BIT, 2, 0, os.O_CREAT)]
        program += [(_IF_ANY_BIT, 0, 1, os.O_WRONLY | os.O_RDWR | os.O_TRUNC), (_RETURN, 0, 0, _DENY)]
        program += [(_RETURN, 0, 0, _ALLOW)]
    program += [(_RETURN, 0, 0, _ALLOW)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    _call("prctl", _NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    return (
        _call("prctl", _SET_SECCOMP, _FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0)
        == 0
    )


def _mappings() -> list[str]:
    return Path("/proc/self/maps").read_text(errors="replace").splitlines()


def _sandbox(folders: Sequence[str]) -> bool:
    """macOS's own sandbox, as `sandbox-exec -p` would set it. Untested."""
    allowed = " ".join(f"(subpath {json.dumps(folder, ensure_ascii=False)})" for folder in ("/dev", *folders))
    profile = f"(version 1) (allow default) (deny file-write*) (allow file-write* {allowed})"
    return bool(
        _libc.sandbox_init(os.fsencode(profile), ctypes.c_uint64(0), ctypes.byref(ctypes.c_char_p())) == 0
    )
