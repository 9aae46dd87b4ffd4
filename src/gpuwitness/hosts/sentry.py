"""A small program that stands beside each transport and does what the verifier's own process cannot.

It notes when each piece of the host's output arrives. A thread would first wait for the interpreter's lock,
which another session's arithmetic can hold. And it ends the transport if the verifier dies.
It is run by path, once a session, so it imports little and nothing of the package.
"""

import os
import select
import struct
import sys
import time

STAMP = struct.Struct(">QI")
"""Comes before each piece: the time, on the verifier's clock, which all processes share, and the length."""
HANG_UP = b"done"
"""A terminal does not pass on the end of its input, so the worker also stops at bytes that are no frame."""
STAMP_NOW, SHELL_IS_OURS = b"\0", b"\1"
"""The verifier's orders. Until the second, nothing is typed at the host: it may reach someone's programs."""

_ORDERS, _TO_VERIFIER = 0, 1
_PIECE_BYTES = 1 << 16
_SIGKILL = 9


def _relay(from_host: int, most_bytes: int, clock: int, orders: set[bytes]) -> None:
    """Returns when the verifier has gone. `orders` gains those that it gave."""
    os.set_blocking(_TO_VERIFIER, False)
    waiting = bytearray()
    ended = False
    while waiting or not ended:
        poll = select.poll()
        poll.register(_ORDERS, select.POLLIN)
        if not ended and len(waiting) < most_bytes:
            poll.register(from_host, select.POLLIN)
        if waiting:
            poll.register(_TO_VERIFIER, select.POLLOUT)
        ready = dict(poll.poll())
        if from_host in ready:
            piece = os.read(from_host, _PIECE_BYTES)
            waiting += STAMP.pack(time.clock_gettime_ns(clock), len(piece)) + piece
            ended = not piece
        if _ORDERS in ready:
            if not (order := os.read(_ORDERS, 1)):
                return
            orders.add(order)
            if order == STAMP_NOW:
                waiting += STAMP.pack(time.clock_gettime_ns(clock), 0)
        if _TO_VERIFIER in ready:
            del waiting[: os.write(_TO_VERIFIER, waiting)]
    os.close(_TO_VERIFIER)
    while os.read(_ORDERS, 1):
        pass


def main(from_host: int, to_host: int, group: int, most_bytes: int, hang_up_ms: int, clock: int) -> None:
    orders: set[bytes] = set()
    try:
        _relay(from_host, most_bytes, clock, orders)
    finally:
        try:
            if SHELL_IS_OURS in orders:
                os.write(to_host, HANG_UP)
        finally:
            os.close(to_host)
            time.sleep(hang_up_ms / 1000)
            os.killpg(group, _SIGKILL)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
