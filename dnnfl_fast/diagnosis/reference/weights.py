"""Naming how stored tensors differ from the values that the reference implies for them."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from dnnfl_fast.data import are_all_finite
from dnnfl_fast.diagnosis import transformations
from dnnfl_fast.diagnosis.differences import Difference
from dnnfl_fast.diagnosis.reference.recording import find_common_module
from dnnfl_fast.diagnosis.reference.values import compute_error
from dnnfl_fast.graph import Trace, find_unit_groups
from dnnfl_fast.graph.units import UnitLayout, get_model_state

INITIAL_WEIGHTS = "its weights are random or constant initial values, as if never loaded"
_MAX_BLAMED_CHANNELS, _SAMPLE_SIZE = 8, 4096
_MAX_UNRELATED_CORRELATION = 0.25


class WeightDescriber:
    """Turns new values for a borrowed `model`'s tensors into differences, one for each owner."""

    def __init__(self, model: nn.Module, trace: Trace, reference: nn.Module) -> None:
        self.state, self.reference_state = get_model_state(model), get_model_state(reference)
        self._roles = {
            tensor: (group, role)
            for group in find_unit_groups(model, trace).values()
            for role, tensor in group.tensors.items()
        }

    def get_owner_name(self, key: str) -> str:
        """The unit group that holds the tensor `key`, else its module, else `key` itself."""
        if self.state[key] in self._roles:
            return self._roles[self.state[key]][0].name
        return key.rpartition(".")[0] or key

    def list_differences(self, expected: Mapping[str, Tensor]) -> list[Difference]:
        """Describe the tensors of `expected`, by key, that the model does not hold already."""
        by_owner = defaultdict[str, dict[str, Tensor]](dict)
        for key, tensor in expected.items():
            if not is_equal_after_cast(self.state[key], tensor):
                by_owner[self.get_owner_name(key)][key] = tensor.detach().to(self.state[key])
        differences = []
        for name, changed in by_owner.items():
            description, is_specific = self._describe(changed)
            error = max(compute_error(self.state[key], new) for key, new in changed.items())
            shares = self._find_dominant_channels(changed)
            differences.append(
                Difference(
                    name, "weights", description, error, frozenset(), changed, shares, is_specific
                )
            )
        return differences

    def _get_rows(self, key: str, tensor: Tensor) -> Tensor:
        group, role = self._roles.get(self.state[key], (None, ""))
        layout = group.layouts[role] if group and group.kind != "embedding" else UnitLayout()
        return layout.to_rows(tensor)

    def _describe(self, changed: Mapping[str, Tensor]) -> tuple[str, bool]:
        """A clause for the tensors of one owner, and whether it names a specific fault."""
        group = self._roles.get(self.state[next(iter(changed))], (None,))[0]
        by_clause = defaultdict[str | None, list[str]](list)
        for key, expected in changed.items():
            actual = self.state[key]
            rows = self._get_rows(key, actual), self._get_rows(key, expected)
            clause = self._describe_tensor(*rows) or self._find_original(key)
            if not clause and actual.ndim > 1 and not _is_related(actual, expected):
                if transformations.find_initializer(rows[0]):
                    return INITIAL_WEIGHTS, True
                return "its weights are unrelated to the reference's", False
            by_clause[clause].append(key.rpartition(".")[2])
        if (
            group
            and group.keys.get("mean") in changed
            and transformations.has_default_values(group)
        ):
            return "its running statistics are the initial defaults, mean 0 and variance 1", True
        if len(changed) > 1 and by_clause.keys() == {"every value is 1", "every value is 0"}:
            return INITIAL_WEIGHTS, True
        clauses = []
        for clause, names in by_clause.items():
            subject = " and ".join(dict.fromkeys(names))
            if subject.startswith("bias") and clause == "every value is 0":
                clauses.append(f"its {subject} is zero, as if missing")
            elif clause:
                clauses.append(f"in its {subject}, {clause}")
            else:
                subject = subject.replace("running_mean and running_var", "running statistics")
                clauses.append(f"its {subject} {'differ' if len(names) > 1 else 'differs'}")
        return "; ".join(clauses), any(by_clause)

    def _describe_tensor(self, actual: Tensor, expected: Tensor) -> str | None:
        if not actual.is_floating_point():
            return None
        if not are_all_finite(actual) and are_all_finite(expected):
            return "some values are NaN or infinite"
        return transformations.describe_change(actual, expected, _get_precision(actual, expected))

    def _find_original(self, own_key: str) -> str | None:
        """A clause if the tensor is another of the reference's, as after a wrong key mapping."""
        actual = self.state[own_key]
        for key, tensor in self.reference_state.items():
            if tensor.shape == actual.shape and tensor.numel() > 1 and not tensor.is_quantized:
                corner = (slice(0, 2),) * tensor.ndim
                pairs = (actual[corner], tensor[corner]), (actual, tensor)
                if all(is_equal_after_cast(*pair) for pair in pairs):
                    suffix = key.removeprefix(f"{find_common_module([key, own_key])}.")
                    return f"the values are those of the reference's {suffix}, as if swapped"
        return None

    def _find_dominant_channels(self, changed: Mapping[str, Tensor]) -> dict[int, float]:
        """Each unit's fraction of the change, if a few units hold 90% of it."""
        errors = []
        for key, expected in changed.items():
            group, role = self._roles.get(self.state[key], (None, ""))
            if group is None or group.kind in ("embedding", "parameter"):
                return {}
            rows = group.layouts[role].to_rows(self.state[key].float() - expected.float())
            norms = rows.reshape(len(rows), -1).norm(dim=1) / (expected.float().norm() + 1e-6)
            errors.append(norms.cpu().double().square())
        shares = torch.stack(errors).nan_to_num(1e30, 1e30).sum(0)
        shares /= shares.sum()
        channels = (shares > max(100 * float(shares.median()), 1e-6)).nonzero()[:, 0]
        max_count = min(_MAX_BLAMED_CHANNELS, max(1, len(shares) // 4))
        if len(channels) > max_count or not shares[channels].sum() >= 0.9:
            return {}
        return dict(zip(channels.tolist(), shares[channels].tolist(), strict=True))


def is_equal_after_cast(tensor: Tensor, expected: Tensor) -> bool:
    """Whether the two differ by no more than a cast, a fold or a merge rounds."""
    if tensor.shape != expected.shape or tensor.is_quantized != expected.is_quantized:
        return False
    if tensor.dtype == expected.dtype and torch.equal(tensor, expected.to(tensor.device)):
        return True
    if not (tensor.is_floating_point() and expected.is_floating_point()):
        return not tensor.is_quantized and torch.equal(tensor, expected.to(tensor))
    precision = _get_precision(tensor, expected)
    expected = expected.to(tensor.device)
    typical = float(_sample_elements(expected).nan_to_num(0, 0, 0).abs().median())
    return all(
        torch.allclose(select(tensor), select(expected), precision, precision * typical, True)
        for select in (_sample_elements, Tensor.float)
    )


def _sample_elements(tensor: Tensor) -> Tensor:
    """At most a few thousand evenly spaced elements, as float32."""
    step = (tensor.numel() // _SAMPLE_SIZE) | 1
    return tensor.take(torch.arange(0, tensor.numel(), step, device=tensor.device)).float()


def _get_precision(*tensors: Tensor) -> float:
    return max(1e-5, *(torch.finfo(tensor.dtype).eps for tensor in tensors))


def _is_related(actual: Tensor, expected: Tensor) -> bool:
    """Whether most elements are equal, or the two are correlated."""
    actual, expected = _sample_elements(actual), _sample_elements(expected)
    if actual.isclose(expected, 0.01, 0).float().mean() > 0.5:
        return True
    correlation = torch.cosine_similarity(actual, expected, 0)
    return abs(float(correlation)) > _MAX_UNRELATED_CORRELATION + 1 / math.sqrt(actual.numel())
