from collections.abc import Sequence
from typing import Any

def lend(
    idle: list[Any],
    block: tuple[int, Any],
    type: tuple[int, int],
    shape: Sequence[int],
    strides: Sequence[int],
) -> object: ...
def launch(launch_kernel: int, table: bytes, starts: Sequence[int]) -> int: ...
