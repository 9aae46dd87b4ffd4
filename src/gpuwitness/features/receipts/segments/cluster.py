"""Spreads segments over Dask. Each runs in a process of its own, since a script takes one over."""

import importlib.util
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.progress import Progress
from gpuwitness.core.refusal import Refusal
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding
from gpuwitness.features.receipts.segments.orders import Order, Segment


class _Answer(msgspec.Struct):
    segments: list[Segment]
    error: Finding | None = None


def spread(
    order: Order, jobs: int | None, address: str | None, done: Callable[[Segment], None], progress: Progress
) -> None:
    if importlib.util.find_spec("distributed") is None:
        raise WitnessError("no-dask", "--jobs and --cluster need Dask: `pip install distributed`.")
    dask: Any = importlib.import_module("distributed")
    with ExitStack() as stack:
        where = address.strip() if address else stack.enter_context(_local_cluster(dask, jobs))
        try:
            client = dask.Client(where, timeout=limits.CLUSTER_CONNECT_S, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            message = f"Cannot reach a Dask scheduler at {where} ({printable(str(error))})."
            raise WitnessError("no-cluster", message) from None
        stack.enter_context(client)
        if not client.nthreads():
            progress("The cluster has no workers yet; waiting for one", 0, 1)
        # The latest first: they have the most steps to skip.
        orders = [msgspec.structs.replace(order, starts=(start,)) for start in reversed(order.starts)]
        futures = client.map(redo_apart, list(map(msgspec.json.encode, orders)), retries=2, pure=False)
        for future in dask.as_completed(futures, loop=client.loop):
            try:
                answer = msgspec.json.decode(future.result(), type=_Answer)
            except (Exception, dask.CancelledError) as error:
                message = f"A segment could not be redone ({printable(str(error))}); run this again to go on."
                raise WitnessError("cluster-failed", message) from None
            if answer.error:
                raise WitnessError(answer.error.code, answer.error.message)
            for segment in answer.segments:
                done(segment)


def _local_cluster(dask: Any, jobs: int | None) -> Any:
    """Its workers only wait on processes, so threads will do. TLS keeps this machine's other users out."""
    return dask.LocalCluster(
        n_workers=jobs,
        threads_per_worker=1,
        processes=False,
        host="127.0.0.1",
        protocol="tls://",
        security=True,
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        memory_limit=None,
        silence_logs=logging.ERROR,
    )


def redo_apart(order: bytes) -> bytes:
    """A worker's task, on one core. If the process dies this raises, and Dask tries again."""
    with tempfile.TemporaryDirectory() as scratch:
        answer = Path(scratch) / "answer"
        with subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, order.decode(), answer],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            env=os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"},
        ) as process:
            process.wait()
        if not answer.exists():
            raise ChildProcessError(f"its process ended with status {process.returncode}")
        return answer.read_bytes()


def _die_with_the_worker() -> None:
    os.read(0, 1)
    os._exit(1)


def _main(text: str, out: Path) -> None:
    threading.Thread(target=_die_with_the_worker, daemon=True).start()
    order, answer = msgspec.json.decode(text, type=Order), _Answer([])
    try:
        from gpuwitness.features.receipts.segments.redo import Pass

        os.chdir(order.folder)
        Pass(order, answer.segments.append, lambda step: None).run()
    except (WitnessError, Refusal) as error:
        answer.error = Finding(error.code, error.message)
    except OSError as error:
        answer.error = Finding("missing-file", f"A worker cannot use {error.filename}: {error.strerror}.")
    out.write_bytes(msgspec.json.encode(answer))


if __name__ == "__main__":
    _main(sys.argv[1], Path(sys.argv[2]))
