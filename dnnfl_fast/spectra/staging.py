"""16-bit counters that take packed bits, and move into a spectrum's totals before they wrap."""

import torch
from torch import Tensor

from dnnfl_fast import kernels
from dnnfl_fast.spectra.observation import BitObservation, Layout

_MAX_RUN_COUNT = torch.iinfo(torch.int16).max


class StagedCounts:
    """Recent runs' counts by group and element, in the activations' memory order."""

    def __init__(self) -> None:
        self._counters: Tensor | None = None
        self._run_count = 0
        self._orders: dict[str, kernels.Order] = {}
        self._reserved: set[str] = set()

    def add(
        self, observation: BitObservation, outcomes: Tensor, totals: Tensor, layout: Layout
    ) -> None:
        """Count the rows of `observation` by outcome. `totals` is int64, groups × neurons."""
        # The kernel separates two outcomes, so it runs once for each pair of groups.
        pair_count = -(-len(totals) // 2)
        for start in range(0, len(outcomes), _MAX_RUN_COUNT):
            bits = observation.data[start : start + _MAX_RUN_COUNT]
            is_reordered = (observation.orders, observation.reserved) != (
                self._orders,
                self._reserved,
            )
            if is_reordered or self._run_count + len(bits) > _MAX_RUN_COUNT:
                self.flush(totals, layout)
            if self._counters is None or self._counters.device != totals.device:
                shape = 2 * pair_count, layout.first_tiles[-1] * kernels.TILE
                self._counters = totals.new_zeros(shape, dtype=torch.int16)
            if pair_count == 1:
                kernels.count_bits(bits, outcomes[start:], self._counters)
            else:
                first_groups = torch.arange(0, len(totals), 2, device=totals.device)
                offsets = outcomes[start:] - first_groups[:, None]
                offsets = offsets.masked_fill(offsets < 0, kernels.EXCLUDED)
                pair_outcomes = offsets.clamp(max=kernels.EXCLUDED).to(torch.uint8)
                for pair, counters in zip(pair_outcomes, self._counters.split(2), strict=True):
                    kernels.count_bits(bits, pair, counters)
            self._orders, self._reserved = observation.orders, observation.reserved
            self._run_count += len(bits)

    @torch.inference_mode(False)
    def flush(self, totals: Tensor, layout: Layout) -> None:
        """Add the counters to `totals`, and zero them."""
        if self._counters is None or not self._run_count:
            return
        for index, (name, counts) in enumerate(layout.split(totals).items()):
            start, stop = (tile * kernels.TILE for tile in layout.first_tiles[index : index + 2])
            target = counts.permute(0, *self._orders[name])
            staged = self._counters[: len(totals), start:stop]
            if name in self._reserved:
                # A tile's counters are by bit and then by byte; these elements are the reverse.
                staged = staged.unflatten(1, (-1, 8, kernels.LANES)).mT.flatten(1)
            target += staged[:, : layout.sizes[index]].view(target.shape)
        self._counters.zero_()
        self._run_count = 0
