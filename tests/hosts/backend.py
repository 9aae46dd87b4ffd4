"""A back end that does as it is told. It is sent as part of the worker, so it keeps to Python 3.9."""

import contextlib
import os
import sys
import threading
import time

from gpuwitness.core.refusal import Refusal
from gpuwitness.cuda.sources import kernel_sources


class Obedient:
    def __init__(self):
        self.gate = threading.Event()
        self.meetings = {}

    def inventory(self):
        return {
            "pid": os.getpid(),
            "python": list(sys.version_info[:2]),
            "terminal": "SSH_TTY" in os.environ,
            "environment": dict(os.environ),
            "site": any("-packages" in folder for folder in sys.path),
        }

    def handle(self, card, op, args, body):
        return getattr(self, op)(body, **args)

    def echo(self, body, **args):
        return args, body

    def meet(self, body, cards):
        self.meetings.setdefault(cards, threading.Barrier(cards)).wait(10)
        return {}, b""

    def sleep(self, body, duration_s):
        time.sleep(duration_s)
        return {
            "done_ns": time.clock_gettime_ns(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC_RAW))
        }, b""

    def wait(self, body):
        self.gate.wait(60)
        return {"late": True}, body

    def release(self, body):
        self.gate.set()
        return {}, b""

    def chatter(self, body):
        print("from Python", flush=True)
        os.write(1, b"from C")
        os.write(2, b"an error from C")
        with contextlib.suppress(EOFError):
            input()
        return {}, b""

    def refuse(self, body, code, message, modelled_s=None):
        raise Refusal(code, message, modelled_s)

    def evaluate(self, body, source):
        return {"result": eval(source)}, b""

    def kernels(self, body):
        return kernel_sources(), b""


def open_host():
    return Obedient()
