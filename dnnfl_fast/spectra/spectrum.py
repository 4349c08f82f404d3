"""Hit spectra: how often each neuron was active in failing and in passing runs."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast import kernels
from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count
from dnnfl_fast.graph.sites import Layers
from dnnfl_fast.runtime.transfers import upload_indices
from dnnfl_fast.spectra import operators, positions, ranking, scoring, storage
from dnnfl_fast.spectra.accumulator import Accumulator, Provenance
from dnnfl_fast.spectra.arguments import (
    ChannelAxis,
    align_mask,
    convert_activations,
    convert_groups,
    convert_names,
    convert_outcomes,
    get_channel_axis,
)
from dnnfl_fast.spectra.observation import (
    MAX_NEURONS,
    BitObservation,
    HitObservation,
    Layout,
    Observation,
    encode_outcomes,
)
from dnnfl_fast.spectra.ranking import Suspect
from dnnfl_fast.spectra.recorder import Recorder
from dnnfl_fast.spectra.scoring import Counts, Formula, GroupCounts
from dnnfl_fast.spectra.staging import StagedCounts
from dnnfl_fast.spectra.thresholds import Threshold, Thresholds

UNITS = ("element", "channel", "layer")
_POSITION_RUNS = "position_runs/"
"""Prefixes an element layer's name, for the runs that were counted at some positions only."""

Group = int | str


class Spectrum(Accumulator):
    """Counts of activity by outcome. A neuron is active when its output exceeds `threshold`."""

    kind = "spectrum"

    def __init__(
        self,
        unit: str = "element",
        threshold: Threshold = 0.0,
        groups: int | Sequence[Group] | None = None,
    ) -> None:
        """
        Args:
            unit: With "element" a neuron is one (c, h, w). With "channel" it pools a channel's
                positions, each counting once per run. "layer" counts channels, and scores a layer
                by their mean score.
            threshold: A number, or a dict with an entry for every layer: a number, or an array
                with one per channel.
            groups: The number or the names of groups of runs, to count in place of passing and
                failing runs.
        """
        if unit not in UNITS:
            raise make_unknown_name_error("unit", unit, UNITS)
        self.groups: list[Group] | None = convert_groups(groups)
        super().__init__(len(self.groups) if self.groups else 2)
        self.unit: str = unit
        self._thresholds = Thresholds(threshold)
        self._staged = StagedCounts()
        self._spare: list[Tensor] = []
        self._handle = operators.create_handle(self)

    @property
    def threshold(self) -> float | dict[str, float | list[float]]:
        return self._thresholds.value

    @property
    def options(self) -> dict[str, Any]:
        options = {"unit": self.unit, "threshold": self.threshold}
        return options | {"groups": self.groups} if self.groups else options

    @property
    def neurons(self) -> int:
        """How many are ranked."""
        return len(self.layout.names) if self.unit == "layer" else self.layout.starts[-1]

    @property
    def passed(self) -> int:
        """Passing runs. Both runs of a relation's pair count."""
        self._require_outcomes()
        return super().passed

    @property
    def failed(self) -> int:
        self._require_outcomes()
        return super().failed

    @property
    def group_sizes(self) -> dict[Group, int]:
        """The runs in each group; without `groups`, those that "passed" and "failed"."""
        return dict(zip(self._get_group_names(), self._read_counts("runs")[:-1], strict=True))

    def update(
        self,
        activations: Mapping[str, Any],
        failed: Any,
        channel_axis: ChannelAxis = 1,
        *,
        mask: Any = None,
    ) -> None:
        """Add a batch. An update that raises leaves the spectrum as it was.

        Under torch.compile this is the custom operator `dnnfl_fast::update`.

        Args:
            activations: Each layer's batch-first tensor, NumPy array or DLPack array. Every update
                names the same layers.
            failed: One bool per input or, with `groups`, one group index. With one per token or
                pixel instead, each of those is a run.
            channel_axis: The dimension that holds channels, counting the batch as 0; or a dict
                with one for each layer.
            mask: One bool or integer per input, token or pixel. Those with 0 are not counted.
        """
        if not torch.compiler.is_compiling():
            self._update(activations, failed, channel_axis, mask)
            return
        names = list(activations)
        tensors = [torch.as_tensor(activations[name]).detach() for name in names]
        axes = [channel_axis if isinstance(channel_axis, int) else channel_axis[n] for n in names]
        mask = None if mask is None else torch.as_tensor(mask)
        operators.update(self._handle, names, tensors, axes, torch.as_tensor(failed), mask)

    def attach(self, model: nn.Module, layers: Layers, channel_axis: ChannelAxis = 1) -> Recorder:
        """Record the model's forward passes inside a `with` block, for `Recorder.update` to count.

        Args:
            model: It may be compiled, training or under autocast. Its hooks are removed on exit.
            layers: Module names, globs over them, or module classes. `name#2` is a second call.
            channel_axis: As in `update`.

        Returns:
            The context manager.
        """
        return Recorder(self, model, layers, channel_axis)

    def __getitem__(self, layer: str) -> Counts:
        """A copy of the layer's counts."""
        self._require_outcomes()
        counts = self.get_group_counts(layer)
        ep, ef = counts.active
        by_position = _POSITION_RUNS + layer in self._state
        passed, failed = counts.total if by_position else counts.total.flatten().tolist()
        return Counts(ef, ep, failed, passed)

    def get_group_counts(self, layer: str) -> GroupCounts:
        """Return a copy of the layer's counts, with a row for each of `group_sizes`."""
        index = self._get_layer_index(layer)
        self._flush_updates()
        shape = self.layout.shapes[layer]
        flat = self._state["counts"][:, self.layout.starts[index] : self.layout.starts[index + 1]]
        total = self._state["positions"][:, index].view(-1, *[1] * len(shape))
        position_runs = self._state.get(_POSITION_RUNS + layer, 0)
        return GroupCounts(flat.unflatten(1, shape).clone(), total + position_runs)

    def select_groups(
        self, failing: Group | Sequence[Group], passing: Group | Sequence[Group] | None = None
    ) -> "Spectrum":
        """Return a spectrum of passing and failing runs, which can be ranked.

        Args:
            failing: The group or groups whose runs count as failing.
            passing: Those whose runs count as passing; by default, all the others.
        """
        failing_rows = self._find_group_indices(failing)
        other_rows = [index for index in range(self.group_count) if index not in failing_rows]
        passing_rows = other_rows if passing is None else self._find_group_indices(passing)
        if not set(passing_rows) <= set(other_rows):
            raise InputError(f"failing={failing!r} and passing={passing!r} share a group")
        rows = [upload_indices(each, self.device) for each in (passing_rows, failing_rows)]
        tensors = {}
        for name, tensor in self.get_tensors().items():
            if name.startswith("nonfinite/"):
                tensors[name] = tensor
            elif not name.startswith("tests/"):
                excluded = [tensor[-1]] if name == "runs" else []
                tensors[name] = torch.stack([*(tensor[each].sum(0) for each in rows), *excluded])
        selected = Spectrum(self.unit, self.threshold)
        selected.open(self.layout, self.device, None)
        selected._add_tensors(tensors)
        return selected

    def __iter__(self) -> Iterator[str]:
        return iter(self.layers)

    def __repr__(self) -> str:
        runs = f"groups={self.group_sizes}"
        if not self.groups:
            runs = f"passed={self.passed}, failed={self.failed}"
        sizes = f"layers={len(self.layers)}, neurons={self.neurons}"
        return f"Spectrum(unit={self.unit!r}, {sizes}, {runs})"

    def scores(self, method: Formula = "ochiai") -> dict[str, Tensor]:
        """Every neuron's suspiciousness, as float64 tensors by layer.

        Args:
            method: A formula's name, or a function `(ef, ep, nf, np)`. That is called once for
                each layer with float64 tensors in its shape, and returns a score per neuron.
        """
        scoring.require_formula(method)
        self._require_outcomes()
        if not self.layout.names:
            return {}
        if self._can_use_layer_totals([method]):
            self._flush_updates()
            spans, _ = ranking.build_spans(self.layout, self._state["positions"])
            size, name = self.layout.starts[-1], str(method)
            scored = kernels.score_spans(self._state["counts"], spans, [name], size)
            scores = self.layout.split(scored[name].scores)
        else:
            scores = {n: scoring.compute_scores(self.get_group_counts(n), method) for n in self}
        return {k: v.nanmean() for k, v in scores.items()} if self.unit == "layer" else scores

    def top(self, k: int = 100, method: Formula = "ochiai") -> list[Suspect]:
        """The k most suspicious neurons, best first; none if no run failed.

        Args:
            k: The number of suspects.
            method: As in `scores`. A neuron whose score is NaN is not ranked.
        """
        return self.rankings(k, [method])[method]

    def rankings(
        self, k: int = 100, methods: Sequence[Formula] = kernels.FORMULAS
    ) -> dict[Formula, list[Suspect]]:
        """`top` under several formulas. The built-in ones share one pass over the counts."""
        require_count("k", k, least=0)
        methods = [methods] if isinstance(methods, str) or callable(methods) else list(methods)
        for method in methods:
            scoring.require_formula(method)
        if not (self.failed and k):
            return {method: [] for method in methods}
        if self.unit == "layer" or not self._can_use_layer_totals(methods):
            return {method: ranking.select_top_scores(self.scores(method), k) for method in methods}
        self._flush_updates()
        counts, runs = self._state["counts"], self._state["positions"]
        suspects = ranking.select_top_counts(counts, self.layout, runs, k, list(map(str, methods)))
        return {method: suspects[str(method)] for method in methods}

    def get_neuron_shape(self, shape: Sequence[int], axis: int) -> tuple[int, ...]:
        return tuple(shape) if self.unit == "element" else super().get_neuron_shape(shape, axis)

    def open(self, layout: Layout, device: torch.device, provenance: Provenance | None) -> None:
        if layout.names and not self.layout.names:
            self._require_layout(layout)
        super().open(layout, device, provenance)

    def observe(
        self, layout: Layout, rows: int, device: torch.device, axes: Mapping[str, int]
    ) -> Observation:
        if self.unit == "element":
            return BitObservation(layout, rows, device, axes, self._thresholds, self._spare)
        return HitObservation(layout, rows, device, axes, self._thresholds)

    def require_layers(self, names: Collection[str]) -> None:
        """Raise InputError unless `names` are this spectrum's layers."""
        for name in names:
            self._get_layer_index(name)
        if len(names) < len(self.layout.names):
            raise InputError(f"layer {min(self.layout.shapes.keys() - names)!r} is missing")

    def add_masked(self, observation: Observation, outcomes: Tensor, mask: Tensor | None) -> None:
        """`add` one run of each input, leaving out the inputs that `mask` covers entirely."""
        if mask is not None:
            is_counted = align_mask(mask, outcomes)
            observation.flags = observation.flags * is_counted[:, None]
            # Neither a group nor excluded.
            outcomes = torch.where(is_counted, outcomes.long(), self.group_count + 1)
        self.add([observation], outcomes)

    def merge_state(
        self, header: Mapping[str, Any], tensors: Mapping[str, Tensor], allow_overlap: bool = True
    ) -> None:
        for key in tensors.keys() & self._state.keys():
            if key.startswith(_POSITION_RUNS) and tensors[key].shape != self._state[key].shape:
                layer = key.removeprefix(_POSITION_RUNS)
                raise InputError(f"cannot merge spectra with different positions in {layer!r}")
        super().merge_state(header, tensors, allow_overlap)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _handle=operators.create_handle(self))

    def _update_from_operator(
        self, names: list[str], tensors: list[Tensor], axes: list[int], failed: Tensor, mask: Any
    ) -> None:
        activations = dict(zip(names, tensors, strict=True))
        self._update(activations, failed, dict(zip(names, axes, strict=True)), mask)

    def _update(
        self, activations: Mapping[str, Any], failed: Any, channel_axis: ChannelAxis, mask: Any
    ) -> None:
        tensors = convert_activations(activations)
        layout = self.layout
        if layout.names and tensors.keys() != layout.shapes.keys():
            self.require_layers(tensors.keys())
        axes = {name: get_channel_axis(channel_axis, name, t.ndim) for name, t in tensors.items()}
        if not layout.names:
            layout = Layout(
                {
                    name: self.get_neuron_shape(t.shape[1:], axes[name])
                    for name, t in tensors.items()
                }
            )
            self._require_layout(layout)
        first = next(iter(tensors.values()))
        row_count, device = first.shape[0], first.device
        group_count = self.group_count if self.groups else None
        outcomes, mask = convert_outcomes(failed, mask, row_count, group_count, device)
        if outcomes.ndim > 1 or (mask is not None and mask.ndim > 1):
            tensors = {name: tensor.detach() for name, tensor in tensors.items()}
            for name, tensor in tensors.items():
                self._require_positions(layout, name, tensor, axes[name], first)
        if outcomes.ndim > 1:
            self._add_positions(layout, tensors, axes, outcomes, mask)
            return
        observation = self.observe(layout, row_count, device, axes)
        if mask is not None and mask.ndim > 1:
            observation.padding = positions.find_padding(mask, tensors, axes)
        observation.record(tensors)
        self.open(layout, device, None)
        self.add_masked(observation, outcomes, mask)

    @torch.inference_mode(False)
    def _add_positions(
        self,
        layout: Layout,
        tensors: Mapping[str, Tensor],
        axes: Mapping[str, int],
        outcomes: Tensor,
        mask: Tensor | None,
    ) -> None:
        """Count a batch that has an outcome per position."""
        pools = self.unit != "element"
        batch = positions.count_batch(
            self._thresholds, tensors, axes, outcomes, mask, self.group_count, pools
        )
        self.open(layout, outcomes.device, None)
        self._move_state(outcomes.device)
        self._state["runs"] += batch.runs
        for name, counts in self.layout.split(self._state["counts"]).items():
            index = self.layout.index[name]
            counts += batch.active[name]
            self._state["nonfinite"][index] += batch.nonfinite[name]
            if pools or batch.totals[name][0].numel() == 1:
                self._state["positions"][:, index] += batch.totals[name].flatten(1).sum(1)
            else:
                self._add_position_runs(name, axes[name], batch.totals[name])

    def _add_observation(
        self, observation: BitObservation | HitObservation, outcomes: Tensor
    ) -> None:
        if isinstance(observation, HitObservation):
            # Exact: the products are whole numbers far below 2 ** 53.
            groups = encode_outcomes(outcomes, self.group_count).double()
            self._state["counts"] += (groups @ observation.data).long()
            return
        self._staged.add(observation, outcomes, self._state["counts"], self.layout)
        if observation.padding:
            groups = encode_outcomes(outcomes, self.group_count).double()

            def count_unpadded(padding: Tensor) -> Tensor:
                counts = groups @ (~padding).flatten(1).double()
                return counts.long().view(-1, *padding.shape[1:])

            for name, runs in observation.map_padding(count_unpadded).items():
                self._add_position_runs(name, observation.axes[name], runs)

    def _add_position_runs(self, name: str, axis: int, runs: Tensor) -> None:
        key = _POSITION_RUNS + name
        if key not in self._state:
            self._state[key] = runs.new_zeros(self._get_position_shape(self.layout, name, axis))
        self._state[key] += runs

    def _get_position_shape(self, layout: Layout, name: str, axis: int) -> tuple[int, ...]:
        shape = self.group_count, *layout.shapes[name]
        return tuple(1 if index == axis % len(shape) else size for index, size in enumerate(shape))

    @torch.inference_mode(False)
    def _add_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for key in tensors.keys() - self._state.keys():
            if key.startswith(_POSITION_RUNS):
                self._state[key] = self._state["runs"].new_zeros(tensors[key].shape)
        super()._add_tensors(tensors)

    def _allocate_sums(self, neurons: int, device: torch.device) -> dict[str, Tensor]:
        return {"counts": torch.zeros(self.group_count, neurons, dtype=torch.int64, device=device)}

    def _flush_updates(self) -> None:
        super()._flush_updates()
        self._spare.clear()
        if self.layout.names:
            self._staged.flush(self._state["counts"], self.layout)

    def _build_header(self) -> dict[str, Any]:
        is_extended = self.groups or isinstance(self.threshold, dict) or self._has_position_runs()
        return super()._build_header() | ({"version": storage.VERSION} if is_extended else {})

    def _has_position_runs(self) -> bool:
        return any(key.startswith(_POSITION_RUNS) for key in self._state)

    def _can_use_layer_totals(self, methods: Sequence[Formula]) -> bool:
        """Whether one kernel call can score all layers: built-in formulas, a total per layer."""
        return not (any(map(callable, methods)) or self._has_position_runs())

    def _get_group_names(self) -> list[Group]:
        return self.groups or ["passed", "failed"]

    def _find_group_indices(self, groups: Group | Sequence[Group]) -> list[int]:
        names, groups = self._get_group_names(), convert_names(groups)
        selected = groups if isinstance(groups, list | tuple | range) else [groups]
        for group in selected:
            if group not in names:
                raise make_unknown_name_error("group", group, map(str, names))
        return [index for index, name in enumerate(names) if name in selected]

    def _require_outcomes(self) -> None:
        if self.groups:
            raise InputError(
                "this spectrum has groups, not passing and failing runs: call "
                "select_groups(failing), or read get_group_counts(layer) and group_sizes"
            )

    def _require_layout(self, layout: Layout) -> None:
        self._thresholds.require_layers(layout.names)
        if layout.starts[-1] * self.group_count > 2 * MAX_NEURONS:
            raise InputError(
                f"{layout.starts[-1]:,} neurons in {self.group_count:,} groups exceed the limit of "
                f"{2 * MAX_NEURONS:,} counters: use fewer groups or layers, or unit='channel'"
            )

    def _require_positions(
        self, layout: Layout, name: str, tensor: Tensor, axis: int, first: Tensor
    ) -> None:
        """Validate a layer before a mask or outcomes are aligned with its positions."""
        if len(tensor) != len(first):
            raise InputError(f"{name!r}: shape {tuple(tensor.shape)} for {len(first)} inputs")
        if tensor.device != first.device:
            raise InputError(f"{name!r}: on device {tensor.device}, the others on {first.device}")
        if self.unit != "element":
            layout.require_channels(name, tensor, tensor.shape[axis])
            return
        layout.require_elements(name, tensor)
        position_runs = self._state.get(_POSITION_RUNS + name)
        shape = self._get_position_shape(layout, name, axis)
        if position_runs is not None and position_runs.shape != shape:
            raise InputError(f"{name!r}: channel_axis={axis} differs from an earlier update's")
