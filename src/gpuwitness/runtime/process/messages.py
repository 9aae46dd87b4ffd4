"""What passes between a job and its caller."""

import io
import pickle
import traceback
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, ParamSpec, TypeVar

from gpuwitness.core.errors import WitnessError
from gpuwitness.core.refusal import Refusal

P = ParamSpec("P")
T = TypeVar("T")


class Callback(Generic[P, T]):
    """Among a job's arguments, a function that runs in the caller. The job waits for its outcome."""

    def __init__(self, function: Callable[P, T]) -> None:
        self.function = function

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        return self.function(*args, **kwargs)


class Order(NamedTuple):
    search_path: list[str]
    argv: list[str]
    scratch: str | None
    """The folder of the job's view of the files, if it is protected."""
    writable: tuple[str, ...]
    job: bytes
    """Unpickled last, since that imports the job's modules."""


class Call(NamedTuple):
    callback: int
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Outcome(NamedTuple):
    value: Any
    error: BaseException | None = None

    def unwrap(self) -> Any:
        if self.error is not None:
            raise self.error
        return self.value


def outcome_of(function: Callable[[], Any]) -> Outcome:
    try:
        return Outcome(function())
    except BaseException as error:
        told = "".join(traceback.format_exception(error))
        try:
            copy: BaseException = pickle.loads(pickle.dumps(error))
        except Exception:
            return Outcome(None, RuntimeError(told))
        if isinstance(copy, Exception) and not isinstance(copy, WitnessError | Refusal):
            copy.add_note(f"In the other process:\n{told}")
        return Outcome(None, copy)


def pack(job: object, callbacks: list[Callable[..., Any]]) -> bytes:
    """Each Callback is added to `callbacks`, and travels as its place there."""

    class Packer(pickle.Pickler):
        def persistent_id(self, value: object) -> int | None:
            if not isinstance(value, Callback):
                return None
            callbacks.append(value.function)
            return len(callbacks) - 1

    Packer(packed := io.BytesIO()).dump(job)
    return packed.getvalue()


def unpack(job: bytes, call: Callable[[Call], Any]) -> Any:
    class Unpacker(pickle.Unpickler):
        def persistent_load(self, number: int) -> Callback[..., Any]:
            return Callback(lambda *args, **kwargs: call(Call(number, args, kwargs)))

    return Unpacker(io.BytesIO(job)).load()
