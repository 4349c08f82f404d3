"""Detection of NaN and infinity, stored in a model or computed by it."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from dnnfl_fast.data import are_all_finite
from dnnfl_fast.diagnosis.cases import Cases, get_sample_multiplier, run_batched
from dnnfl_fast.diagnosis.findings import DiagnosedSuspect, Finding, create_suspect, rank_suspects
from dnnfl_fast.graph import Site
from dnnfl_fast.graph.interception import ForwardInterceptor
from dnnfl_fast.graph.scores import find_invalid_rows, find_masked_sites
from dnnfl_fast.graph.units import UnitGroup, find_unit_groups
from dnnfl_fast.harness import Harness
from dnnfl_fast.models import get_device_and_dtype
from dnnfl_fast.runtime import Executor
from dnnfl_fast.trees import Tensors, get_tensors

_SEARCHED_INPUT_COUNT = 8


def detect_nonfinite_values(harness: Harness, cases: Cases) -> Finding | None:
    """Find the groups that store NaN or infinity, else the one that overflows on finite `cases`."""
    groups = find_unit_groups(harness.model, harness.trace)
    is_masking = _has_masked_outputs(harness)
    stored = (_find_stored_values(group, is_masking) for group in groups.values())
    suspects = [suspect for suspect in stored if suspect]
    if not suspects and len(cases) and (overflow := _find_overflow(harness, groups, cases)):
        suspects = [overflow]
    if not suspects:
        return None
    others = f" Other layers affected: {len(suspects) - 1}." if len(suspects) > 1 else ""
    summary = f"{suspects[0].layer}: {suspects[0].evidence}{others}"
    return Finding("localized", summary, rank_suspects(suspects))


def _has_masked_outputs(harness: Harness) -> bool:
    outputs = harness.trace.outputs
    has_masks = any(tensor.isneginf().any() for tensor in get_tensors(outputs))
    return has_masks and not find_invalid_rows(outputs).any()


def _find_stored_values(group: UnitGroup, is_masking: bool) -> DiagnosedSuspect | None:
    """`is_masking` says that the outputs hold -inf, which a bias may then store on purpose."""
    flags, problems = [], []
    for role, tensor in group.tensors.items():
        rows, key = group.get_rows(role), group.keys[role]
        if not are_all_finite(tensor):
            is_invalid = ~rows.isfinite()
            # A bare parameter may be an additive attention mask.
            if group.kind == "parameter" or (role == "bias" and is_masking):
                is_invalid &= ~rows.isneginf()
            if is_invalid.any():
                flags.append(is_invalid.reshape(len(rows), -1).any(1))
                problems.append(f"NaN or infinity in {key}")
        elif role == "variance" and (tensor < 0).any():
            flags.append(rows < 0)
            problems.append(f"a negative variance in {key}")
    if not flags:
        return None
    channels = torch.stack(flags).any(0)
    evidence = (
        f"It stores {' and '.join(problems)}, in {int(channels.sum())} of {group.channels} "
        "channels."
    )
    return create_suspect(group.name, _get_single_index(channels), 1.0, evidence)


def _find_overflow(
    harness: Harness, groups: Mapping[str, UnitGroup], cases: Cases
) -> DiagnosedSuspect | None:
    """Find the site where activations grow most, which may precede the overflow."""
    trace, (device, dtype) = harness.trace, get_device_and_dtype(harness.model)
    priority = find_invalid_rows(cases.outputs).int()
    # A fused ReLU on a GPU turns NaN into zero, and 16-bit sums overflow in some orders only.
    if device.type == "cpu" and dtype == torch.float32 and not priority.any():
        return None
    if cases.oracle:
        priority += cases.find_failures()
    count = _SEARCHED_INPUT_COUNT * get_sample_multiplier(trace)
    count *= 4 if dtype == torch.float16 else 1
    inputs = cases.inputs[priority.argsort(descending=True, stable=True)[:count]]
    executor = Executor(harness.model, trace, exact=True)
    is_invalid = run_batched(harness, lambda batch: find_invalid_rows(executor(batch)), inputs)
    if not is_invalid.any():
        return None

    example = inputs[is_invalid][:1]
    floats = [tensor for tensor in get_tensors(example) if tensor.is_floating_point()]
    previous_max = max([1.0, *(float(tensor.abs().max()) for tensor in floats)])
    growth: dict[str, tuple[float, Tensor]] = {}
    for name, (maxima, site_dtype) in _measure_channel_maxima(harness, example).items():
        limit = torch.finfo(site_dtype).max
        maxima = maxima.nan_to_num(limit, limit)
        growth[name] = float(maxima.max()) / previous_max, maxima
        previous_max = max(1.0, float(maxima.max()))
        if previous_max >= limit:
            break
    else:
        return None
    origin = max(growth, key=lambda site: growth[site][0])
    factor, maxima = growth[origin]
    evidence = "" if origin == name else f"Activations grow {factor:.3g} times at {origin}. "
    evidence += (
        f"Finite inputs become NaN or infinite at {name}, in "
        f"{str(site_dtype).removeprefix('torch.')}, for {int(is_invalid.sum())} of "
        f"{len(inputs)} tried."
    )
    owner, channel_count = _find_owner(harness, groups, trace.sites[origin])
    # On a logarithmic scale, these are nearer to the maximum than to the value before the growth.
    index = _get_single_index(maxima >= maxima.max() / math.sqrt(max(1, factor)))
    return create_suspect(owner, index if len(maxima) == channel_count else (), 1.0, evidence)


def _measure_channel_maxima(
    harness: Harness, example: Tensors
) -> dict[str, tuple[Tensor, torch.dtype]]:
    """Return each site's largest magnitude by channel, and its dtype, in execution order."""
    sites, maxima = harness.trace.sites, {}
    masked_sites = find_masked_sites(harness.trace, list(sites.values()))

    def observe(name: str, values: Tensor, module: object) -> None:
        if name in sites and values.is_floating_point():
            is_mask = values == torch.finfo(values.dtype).min
            is_mask |= values.isneginf() & (name in masked_sites)
            rows = values.masked_fill(is_mask, 0).movedim(sites[name].axis, 0).flatten(1)
            maxima[name] = rows.abs().amax(1).cpu().double(), values.dtype

    ForwardInterceptor(harness.model, observe).run(example)
    return maxima


def _find_owner(harness: Harness, groups: Mapping[str, UnitGroup], site: Site) -> tuple[str, int]:
    """Return the name and channel count of the last group up to `site`, else of `site` itself."""
    by_node = {id: group for group in groups.values() for id in (*group.nodes, *group.outputs)}
    node = harness.trace.graph.by_id.get(site.node)
    has_weights = node is not None and any(isinstance(leaf, Tensor) for leaf in node.list_leaves())
    last = max((id for id in by_node if id <= site.node), default=None)
    if last is None or (has_weights and last != site.node):
        return site.name, site.channels
    return by_node[last].name, by_node[last].channels


def _get_single_index(channels: Tensor) -> tuple[int, ...]:
    """Return (index,) if exactly one of `channels` is true, else ()."""
    indices = channels.nonzero()[:, 0].tolist()
    return tuple(indices) if len(indices) == 1 else ()
