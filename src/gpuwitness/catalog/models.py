"""The rows of models.toml, and which of them a host's card is."""

import functools
from importlib import resources

import msgspec

_PROFILES = {
    (7, 0): "volta",
    (7, 5): "turing",
    (8, 0): "ampere",
    (8, 6): "ampere",
    (8, 9): "ada",
    (9, 0): "hopper",
    (10, 0): "blackwell",
}
# ECC takes up to an eighth of a card's memory; a MIG slice or a vGPU short of the whole has at most half.
_MEMORY_MARGIN = 0.2


class Sources(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Keys of the `sources` table in models.toml."""

    memory: str
    tflops: str
    bandwidth: str


class Model(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    profile: str | None = None
    """None where nobody has published how the design adds."""
    sms: int | None = None
    """Stock kernels' orders follow from it. None where they are not modelled."""
    memory_sizes_mib: tuple[int, ...]
    """As NVML reports it, for each variant: with ECC on and off, say."""
    tflops: float
    """Dense bf16, or fp16 on a design without it, accumulated in float32."""
    fp8_tflops: float | None = None
    bandwidth_gbs: float
    peak_tflops: float | None = None
    peak_bandwidth_gbs: float | None = None
    """The datasheet's, where the row's own figure is lower."""
    measured: bool = False
    """The rates rest on this project's probes of a real card. Other rows get a wider margin."""
    family: str
    words: tuple[str, ...] = ()
    """What people write after the family to mean this model."""
    reported_names: tuple[str, ...]
    sources: Sources

    @property
    def memory_mib(self) -> int:
        return min(self.memory_sizes_mib)

    def goes_by(self, reported_name: str) -> bool:
        return _plain(reported_name) in map(_plain, self.reported_names)

    def nearest_memory_mib(self, reported_mib: float) -> int:
        return min(self.memory_sizes_mib, key=lambda size: abs(size - reported_mib))


class Catalog(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    sources: dict[str, str]
    model: tuple[Model, ...]


@functools.cache
def load() -> Catalog:
    return msgspec.toml.decode(
        resources.files(__package__).joinpath("models.toml").read_bytes(), type=Catalog
    )


def models() -> tuple[Model, ...]:
    """Within a family, the commonest first."""
    return load().model


def identify(reported_name: str, memory_mib: float) -> Model | None:
    """The model with just this name and about this much memory. A near name is another card."""
    for model in models():
        size = model.nearest_memory_mib(memory_mib)
        if model.goes_by(reported_name) and abs(memory_mib - size) <= _MEMORY_MARGIN * size:
            return model
    return None


def profile_for(capability: tuple[int, int]) -> str | None:
    """The arithmetic of a CUDA compute capability, where it is known."""
    major, minor = capability
    return _PROFILES.get((major, minor))


def _plain(name: str) -> list[str]:
    # Drivers differ in which brands they put first.
    return [word for word in name.lower().replace("-", " ").split() if word not in ("nvidia", "tesla")]
