"""The result of a throughput measurement."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dnnfl_fast.data import Skipped
from dnnfl_fast.reported import Reported


@dataclass(frozen=True)
class Measurement:
    """Inputs per second at one precision and batch size. None means that it was not measured."""

    precision: str
    batch_size: int
    decoding: float | None = None
    """Reading and preprocessing the data, and moving it to the device."""
    forward: float | None = None
    """The executor's forward pass on a batch that is on the device, with nothing observed."""
    collecting: float | None = None
    """The same with every site counted per element. None if memory ran out."""
    end_to_end: float | None = None
    """Collecting while decoding, as `collect` does after its set-up."""
    torch_forward: float | None = None
    """The model itself, in eager mode."""
    torch_hooks: float | None = None
    """The model itself, with forward hooks that count in torch."""
    peak_bytes: int | None = None
    """The most tensor memory that collecting holds besides the model and the batch."""
    torch_hooks_peak_bytes: int | None = None

    @property
    def limiting_stage(self) -> str:
        """The slowest of "decoding", "forward" and "counting"; or "memory", if that ran out."""
        if self.collecting is None or self.forward is None:
            return "memory"
        if self.decoding is not None and self.decoding < self.collecting:
            return "decoding"
        return "forward" if 2 * self.collecting >= self.forward else "counting"

    @property
    def speedup(self) -> float | None:
        """`collecting` divided by `torch_hooks`."""
        return self.collecting / self.torch_hooks if self.collecting and self.torch_hooks else None

    @property
    def overall(self) -> float | None:
        """`end_to_end` or, without data, `collecting`."""
        return self.end_to_end or self.collecting


@dataclass(frozen=True)
class Throughput(Reported):
    reporter = "throughput"

    measurements: Sequence[Measurement]
    device: str
    layers: Sequence[str]
    """The observed sites."""
    skipped: Sequence[Skipped] = field(repr=False)
    notes: dict[str, str] = field(repr=False)

    @property
    def best(self) -> Measurement:
        """The measurement with the highest `overall` throughput."""
        return max(self.measurements, key=lambda measurement: measurement.overall or 0)
