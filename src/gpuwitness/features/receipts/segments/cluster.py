"""Spreads segments over Dask. Each runs in a process of its own, since a script takes one over."""

import importlib.util
import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import msgspec

from gpuwitness.core import limits
from gpuwitness.core.errors import WitnessError
from gpuwitness.core.progress import Progress
from gpuwitness.core.text import printable
from gpuwitness.core.verdict import Finding
from gpuwitness.features.receipts.segments.apart import redo_apart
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
        futures = client.map(_redo_on_a_worker, orders, retries=2, pure=False)
        for future in dask.as_completed(futures, loop=client.loop):
            try:
                answer: _Answer = future.result()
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


def _redo_on_a_worker(order: Order) -> _Answer:
    """On one core. If the process dies this raises, and Dask tries again."""
    answer = _Answer([])
    try:
        redo_apart(order, answer.segments.append, None, {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"})
    except WitnessError as error:
        if error.code == "script-crashed":
            raise ChildProcessError(error.message) from None
        answer.error = Finding(error.code, error.message)
    return answer
