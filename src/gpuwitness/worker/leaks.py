"""Runs stock PyTorch operators again and again on fixed inputs, and sums up how their outputs vary."""

from __future__ import annotations

import collections
import contextlib
import importlib
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

from ..core.refusal import Refusal
from ..cuda.driver import Device

BINS = 65536
_TERMS = 4  # In each bin. With many, the effects of order average out.
_WIDTH = 16
_MOST_KEPT = 128
_TIMED_CALLS = 30


class Operators:
    """Each has a method that makes its inputs, and one that is the stock call."""

    def __init__(self, torch: Any, bins: int) -> None:
        self._torch = torch
        self._bins = bins
        # On the CPU and from integers, so that every host draws the same bits.
        self._chance = torch.Generator().manual_seed(1)

    def _values(self, *shape: int, binades: int = 30) -> Any:
        """Random signs and mantissas. Over many binades, the first term to arrive decides the rounding."""
        sign, exponent, mantissa = (
            self._torch.randint(low, high, shape, generator=self._chance)
            for low, high in ((-1, 1), (127 - binades, 127 + binades), (0, 1 << 23))
        )
        return (sign << 31 | exponent << 23 | mantissa).int().view(self._torch.float32)

    def _places(self, rows: int) -> Any:
        return self._torch.randperm(rows * _TERMS, generator=self._chance) % rows

    def terms(self) -> list[Any]:
        return [self._places(self._bins), self._values(self._bins * _TERMS)]

    def ordinary_terms(self) -> list[Any]:
        count = self._bins * _TERMS
        return [self._places(self._bins) % (self._bins // 64), self._values(count, binades=1)]

    def rows(self) -> list[Any]:
        rows = self._bins // _WIDTH
        return [self._places(rows), self._values(rows * _TERMS, _WIDTH)]

    def matrices(self) -> list[Any]:
        return [self._values(256, self._bins // 16), self._values(self._bins // 16, 256)]

    def model(self) -> list[Any]:
        """Tokens, their embeddings, and the weights of two layers."""
        width = max(32, self._bins // 256)
        tokens = self._torch.randint(256, (4, 64), generator=self._chance)
        return [
            tokens,
            self._values(256, width, binades=1) / 16,
            self._values(2, 6, width, width, binades=1) / 16,
        ]

    def index_add(self, places: Any, terms: Any) -> Any:
        return terms.new_zeros(self._bins).index_add_(0, places, terms)

    def scatter_add(self, places: Any, terms: Any) -> Any:
        return terms.new_zeros(self._bins).scatter_add_(0, places, terms)

    def embedding(self, places: Any, gradients: Any) -> Any:
        table = gradients.new_zeros(len(places) // _TERMS, _WIDTH, requires_grad=True)
        return self._torch.autograd.grad(
            self._torch.nn.functional.embedding(places, table), table, gradients
        )[0]

    def embedding_bag(self, places: Any, gradients: Any) -> Any:
        table = gradients.new_zeros(len(places) // _TERMS, _WIDTH, requires_grad=True)
        bags = self._torch.nn.functional.embedding_bag(places.view(-1, 2), table, mode="sum")
        return self._torch.autograd.grad(bags, table, gradients[: len(bags)])[0]

    def moe(self, tokens: Any, expert_outputs: Any) -> Any:
        """Each token's experts' outputs, added back into its row in one call."""
        return expert_outputs.new_zeros(len(tokens) // _TERMS, _WIDTH).index_add_(0, tokens, expert_outputs)

    def product(self, a: Any, b: Any) -> Any:
        return a @ b

    def logits(self, tokens: Any, table: Any, layers: Any) -> Any:
        functional = self._torch.nn.functional
        x = functional.embedding(tokens, table)
        for *attention, out, up, down in layers:
            normed = functional.layer_norm(x, x.shape[-1:])
            heads = ((normed @ each).unflatten(-1, (4, -1)).transpose(1, 2) for each in attention)
            x = (
                x
                + functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
                @ out
            )
            x = x + functional.gelu(functional.layer_norm(x, x.shape[-1:]) @ up) @ down
        return x @ table.T

    def gradient(self, tokens: Any, table: Any, layers: Any) -> Any:
        table = table.detach().requires_grad_()
        return self._torch.autograd.grad(self.logits(tokens, table, layers).square().mean(), table)[0]


OPERATORS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "index_add": (Operators.terms, Operators.index_add),
    "scatter_add": (Operators.terms, Operators.scatter_add),
    "embedding_gradient": (Operators.rows, Operators.embedding),
    "embedding_bag_gradient": (Operators.rows, Operators.embedding_bag),
    "moe_dispatch": (Operators.rows, Operators.moe),
    "index_add_ordinary_inputs": (Operators.ordinary_terms, Operators.index_add),
    "dense_product": (Operators.matrices, Operators.product),
    "transformer_logits": (Operators.model, Operators.logits),
    "transformer_gradient": (Operators.model, Operators.gradient),
}


class Leaks:
    """Deterministic mode is the whole process's, so ask one card at a time."""

    def __init__(self, place: str, bins: int = BINS) -> None:
        # Read at the first product. Without it, deterministic mode refuses cuBLAS.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        try:
            self._torch: Any = importlib.import_module("torch")
        except ImportError as error:
            raise Refusal(
                "no-torch", f"The host's Python has no PyTorch ({error}); name one with --python."
            ) from None
        if place != "cpu" and not self._torch.cuda.is_available():
            raise Refusal("no-torch", "The host's PyTorch has no CUDA; name another Python with --python.")
        self._place = place
        self._bins = bins

    @classmethod
    def on_card(cls, device: Device) -> Leaks:
        return cls(f"cuda:{device.index}")

    def prepare(self) -> tuple[dict[str, Any], bytes]:
        return {"torch": str(self._torch.__version__)}, b""

    def measure(
        self,
        operator: str,
        deterministic: bool,
        repeats: int,
        moving: str = "output",
        pad_mib: int = 0,
        stirred: bool = True,
    ) -> tuple[dict[str, Any], bytes]:
        """`moving` is what gets a new address at each call: `nothing`, the `output`, or `all` tensors.
        If `stirred`, a kernel of another size goes before each call, so that its first block lands elsewhere.

        The body has two signed bytes for each output, against its value in float64: how much more often it
        was above than below, in 127ths; and then, as published, the sign of its summed error.
        """
        torch, (make, call) = self._torch, OPERATORS[operator]
        operators = Operators(torch, self._bins)
        torch.cuda.empty_cache()
        # What is kept holds its addresses, and so pushes later tensors to other ones.
        pads = [torch.empty(1 << 19, dtype=torch.uint8, device=self._place) for _ in range(2 * pad_mib)]
        kept: collections.deque[Any] = collections.deque(maxlen=0 if moving == "nothing" else _MOST_KEPT)
        inputs = make(operators)
        exact = call(operators, *(each.double() if each.is_floating_point() else each for each in inputs))
        inputs, exact = [each.to(self._place) for each in inputs], exact.to(self._place)
        lean, error, varied = torch.zeros_like(exact), torch.zeros_like(exact), torch.zeros_like(exact).bool()
        with self._mode(deterministic):
            first = call(operators, *inputs).view(torch.int32)
            for turn in range(repeats):
                copies = [each.clone() for each in inputs] if moving == "all" else inputs
                if stirred:
                    exact.new_ones(1024 * (1 + turn * 37 % 264))
                output = call(operators, *copies)
                varied |= output.view(torch.int32) != first
                lean += (output - exact).sign()
                error += output - exact
                kept.append((copies, output))
                del copies, output
            del pads
            call_s = statistics.median(
                self._timed(call, operators, *inputs) for _ in range(min(repeats, _TIMED_CALLS))
            )
        planes = torch.stack([(lean * 127 / repeats).round(), error.sign()]).to(torch.int8).view(torch.uint8)
        value = {"varied": varied.double().mean().item(), "call_s": call_s}
        return value, bytes(planes.flatten().tolist())

    def _timed(self, call: Any, *arguments: Any) -> float:
        self._wait()
        started_s = time.perf_counter()
        call(*arguments)
        self._wait()
        return time.perf_counter() - started_s

    def _wait(self) -> None:
        if self._place != "cpu":
            self._torch.cuda.synchronize(self._place)

    @contextlib.contextmanager
    def _mode(self, deterministic: bool) -> Iterator[None]:
        # The same switch as use_deterministic_algorithms, which also spends seconds importing the compiler.
        before = self._torch.get_deterministic_debug_mode()
        self._torch.set_deterministic_debug_mode("error" if deterministic else "default")
        try:
            yield
        except RuntimeError as error:
            raise Refusal("torch-error", f"PyTorch refused: {error}") from None
        finally:
            self._torch.set_deterministic_debug_mode(before)
