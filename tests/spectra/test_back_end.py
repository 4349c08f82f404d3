"""The options of `Spectrum` for other tools, against counts taken one run at a time in NumPy."""

import copy
import pickle

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st

from dnnfl_fast import InputError, Spectrum, kernels
from tests.networks import assert_spectra_equal, forbid_synchronization

TEXTBOOK_FORMULAS = {
    "tarantula": lambda ef, ep, nf, np: 1 / (1 + (ep / (ep + np)).nan_to_num() * (ef + nf) / ef),
    "ochiai": lambda ef, ep, nf, np: ef / ((ef + nf) * (ef + ep)).sqrt(),
    "jaccard": lambda ef, ep, nf, np: ef / (ef + nf + ep),
    "dstar": lambda ef, ep, nf, np: ef**2 / (ep + nf),
}


def count_by_position(values, threshold, outcomes, mask, group_count):
    """Active and total runs by group and element. `values` has its channels last."""
    active = np.zeros((group_count, *values.shape[1:]), np.int64)
    total = np.zeros_like(active)
    for index in np.ndindex(values.shape[:-1]):
        if mask[index[: mask.ndim]]:
            target = outcomes[index[: outcomes.ndim]], *index[1:]
            active[target] += values[index] > threshold
            total[target] += 1
    return active, total


def make_tokens(row_count=12):
    mask = torch.arange(5) < torch.randint(1, 6, (row_count, 1))
    return torch.randn(row_count, 5, 7), torch.rand(row_count) < 0.5, mask


@given(
    seed=st.integers(0, 1000),
    unit=st.sampled_from(["element", "channel"]),
    grid=st.sampled_from([(5,), (3, 4)]),
    axis=st.sampled_from([1, -1]),
    groups=st.sampled_from([None, 3, 4]),
    threshold_kind=st.sampled_from(["number", "layer", "channel"]),
    has_position_outcomes=st.booleans(),
    mask_ndim=st.integers(0, 3),
    dtype=st.sampled_from(["float16", "float32", "float64"]),
)
def test_every_combination_of_options_matches_numpy(
    device, seed, unit, grid, axis, groups, threshold_kind, has_position_outcomes, mask_ndim, dtype
):
    random, shape = np.random.default_rng(seed), (9, *grid)
    # Quarters are exact in every dtype, and often equal the threshold.
    values = {name: (random.integers(-4, 5, (*shape, 6)) / 4).astype(dtype) for name in "ab"}
    thresholds = {
        "number": {"a": 0.25, "b": 0.25},
        "layer": {"a": -0.5, "b": 0.5},
        "channel": {"a": random.integers(-3, 4, 6) / 4, "b": 0.0},
    }[threshold_kind]
    outcomes = random.integers(groups or 2, size=shape if has_position_outcomes else 9)
    mask = random.random(shape[:mask_ndim]) < 0.7 if mask_ndim else np.ones(9, bool)
    spectrum = Spectrum(unit, 0.25 if threshold_kind == "number" else thresholds, groups)
    for rows in (slice(0, 4), slice(4, 4), slice(4, 9)):
        tensors = {k: torch.tensor(v[rows]).movedim(-1, axis).to(device) for k, v in values.items()}
        failed = torch.tensor(outcomes[rows] if groups else outcomes[rows] == 1, device=device)
        options = {"mask": torch.tensor(mask[rows], device=device)} if mask_ndim else {}
        with forbid_synchronization(device):
            spectrum.update(tensors, failed, axis, **options)
    for name in values:
        expected = count_by_position(values[name], thresholds[name], outcomes, mask, groups or 2)
        counts = spectrum.get_group_counts(name)
        actual = counts.active, counts.total.expand_as(counts.active)
        for tensor, array in zip(actual, expected, strict=True):
            if unit == "channel":
                array = array.reshape(len(array), -1, 6).sum(1)
            assert np.array_equal(tensor.movedim(axis, -1).cpu(), array)
    is_run = [mask[index[: mask.ndim]].any() for index in np.ndindex(outcomes.shape)]
    expected_sizes = np.bincount(outcomes.flatten()[is_run], minlength=groups or 2)
    assert list(spectrum.group_sizes.values()) == expected_sizes.tolist()


@pytest.mark.parametrize("unit", ["element", "channel"])
def test_groups_match_separate_spectra_on_every_back_end(backend, unit):
    values, groups = torch.randn(40, 3, 500, device=backend), torch.randint(5, (40,))
    values[3, 0, 0] = torch.nan
    threshold = {"a": [0.1, -0.2, 0.0]}
    spectrum = Spectrum(unit, threshold, groups=list("vwxyz"))
    spectrum.update({"a": values}, groups)
    for passing, rows in ((None, groups >= 0), (["v", "w"], (groups < 2) | (groups == 4))):
        rows[3] = True
        expected = Spectrum(unit, threshold)
        expected.update({"a": values[rows]}, groups[rows] == 4)
        assert_spectra_equal(spectrum.select_groups("z", passing), expected)
    assert (spectrum.excluded, spectrum.nonfinite) == (1, {"a": 1})
    with pytest.raises(InputError, match="select_groups"):
        spectrum.top()


def test_outcomes_per_token_equal_tokens_as_inputs(device):
    tokens, _, mask = (tensor.to(device) for tensor in make_tokens())
    pooled, failed = tokens.mean(1), torch.rand(12, 5, device=device) < 0.5
    actual, expected = Spectrum("channel"), Spectrum("channel")
    actual.update({"tokens": tokens, "pooled": pooled}, failed, -1, mask=mask.long())
    repeated = pooled[:, None].expand_as(tokens)
    expected.update({"tokens": tokens[mask], "pooled": repeated[mask]}, failed[mask])
    assert_spectra_equal(actual, expected)


@pytest.mark.parametrize("unit", ["element", "channel"])
def test_pixel_outcomes_apply_to_the_coarser_position_that_covers_them(device, unit):
    features, failed = torch.randn(4, 3, 2, 3, device=device), torch.rand(4, 4, 9) < 0.3
    spectrum = Spectrum(unit)
    spectrum.update({"a": features}, failed)
    enlarged = features.cpu().repeat_interleave(2, 2).repeat_interleave(3, 3)
    ef = ((enlarged > 0) & failed[:, None]).view(4, 3, 2, 2, 3, 3).sum((0, 3, 5))
    assert torch.equal(spectrum["a"].ef.cpu(), ef if unit == "element" else ef.sum((1, 2)))
    assert spectrum.failed == failed.sum()


def test_a_coarser_position_counts_once_if_any_of_its_pixels_is_unmasked():
    mask = torch.zeros(1, 1, 4, 4, dtype=torch.bool)
    mask[0, 0, :3, :2] = True
    spectrum = Spectrum("channel")
    spectrum.update({"a": torch.ones(1, 3, 2, 2)}, [True], mask=mask)
    assert (spectrum["a"].ef.tolist(), spectrum["a"].failed) == ([2, 2, 2], 2)


@pytest.mark.parametrize("per_token", [False, True])
@pytest.mark.parametrize("threshold", [0.0, {"a": [0.0] * 7}])
def test_only_unmasked_nonfinite_values_exclude_an_input(device, per_token, threshold):
    tokens, failed, mask = make_tokens()
    mask[0], mask[1], mask[2] = False, torch.arange(5) < 2, True
    failed = failed[:, None].expand(12, 5) if per_token else failed
    expected = Spectrum("channel", threshold)
    rows = [1, *range(3, 12)]
    expected.update({"a": tokens[rows]}, failed[rows], -1, mask=mask[rows])
    tokens[0, 0, 0], tokens[1, 4, 0], tokens[2, 4, 0] = torch.nan, torch.nan, -torch.inf
    actual = Spectrum("channel", threshold)
    actual.update({"a": tokens.to(device)}, failed, -1, mask=mask)
    assert torch.equal(actual["a"].ef.cpu(), expected["a"].ef)
    assert actual.group_sizes == expected.group_sizes
    assert actual.nonfinite == {"a": actual.excluded} == {"a": 5 if per_token else 1}


def test_thresholds_by_channel_do_not_overflow_float16(device):
    spectrum = Spectrum("channel", {"a": torch.tensor([-60000.0, 60000.0], device=device)})
    spectrum.update({"a": torch.tensor([[60000.0, -60000.0]], device=device).half()}, [True])
    assert (spectrum["a"].ef.tolist(), spectrum.excluded) == ([1, 0], 0)


class DlpackArray:
    """An array of another library, which offers only the DLPack protocol."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_dlpack_arrays_count_like_tensors(device):
    tokens, failed, mask = (tensor.to(device) for tensor in make_tokens())
    actual, expected = Spectrum(), Spectrum()
    actual.update({"a": DlpackArray(tokens)}, DlpackArray(failed), -1, mask=DlpackArray(mask))
    expected.update({"a": tokens}, failed, -1, mask=mask)
    assert_spectra_equal(actual, expected)


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        lambda array: array.astype(">f4"),
        lambda array: array[::-1].copy()[::-1],
        lambda array: np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape),
        # Neither underflows to 0 nor overflows to infinity, as it would in float32.
        lambda array: array.astype(np.float64) * 1e-200,
        lambda array: array.astype(np.float64) * 1e200,
    ],
)
def test_numpy_arrays_count_like_tensors(convert):
    tokens, failed, _ = make_tokens()
    actual, expected = Spectrum(), Spectrum()
    actual.update({"a": convert(tokens.numpy())}, failed.numpy())
    expected.update({"a": tokens}, failed)
    assert_spectra_equal(actual, expected)


@pytest.mark.parametrize("method", kernels.FORMULAS)
@pytest.mark.parametrize(("axis", "mask_shape"), [(1, (30,)), (1, (30, 2, 3)), (-1, (30, 1100))])
def test_built_in_formulas_equal_their_definitions_as_functions(device, method, axis, mask_shape):
    spectrum, failed = Spectrum(), torch.rand(30) < 0.5
    activations = {"a": torch.randn(30, 1100, 2, 3, device=device)}
    spectrum.update(activations, failed, axis, mask=torch.rand(mask_shape) < 0.7)
    is_hit = spectrum["a"].ef > 0
    expected = spectrum.scores(TEXTBOOK_FORMULAS[method])["a"].where(is_hit, 0)
    assert torch.allclose(spectrum.scores(method)["a"], expected)
    top = spectrum.top(20, method)
    assert [each.score for each in top] == pytest.approx(expected.flatten().topk(20)[0].tolist())
    assert all(expected[each.index] == pytest.approx(each.score) for each in top)


def test_a_function_ranks_with_ties_and_without_nan_scores(device):
    spectrum = Spectrum("channel")
    values = torch.tensor([[1.0, 1, 0, 1, 0], [1, 0, 0, 0, 1]], device=device)
    spectrum.update({"a": values}, [True, False])
    top = spectrum.top(9, lambda ef, ep, nf, np: ef / (ef + ep))
    assert [(each.index, each.score, each.rank) for each in top] == [
        ((1,), 1.0, 1.5),
        ((3,), 1.0, 1.5),
        ((0,), 0.5, 3),
        ((4,), 0.0, 4),
    ]
    with pytest.raises(InputError, match="score per neuron"):
        spectrum.top(1, lambda ef, ep, nf, np: ef.sum())


@pytest.mark.parametrize("groups", [None, ["x", "y", "z"]])
def test_extended_state_saves_loads_pickles_and_merges(device, tmp_path, groups):
    options = {"threshold": {"a": np.linspace(-1, 1, 7)}, "groups": groups}
    whole, masked, unmasked = (Spectrum(**options) for _ in range(3))
    for part in (masked, unmasked):
        tokens, failed, mask = make_tokens()
        failed = torch.randint(3, (12,)) if groups else failed
        for each in (whole, part):
            each.update({"a": tokens.to(device)}, failed, -1, mask=mask if part is masked else None)
    masked.save(tmp_path / "saved")
    with safetensors.safe_open(tmp_path / "saved", "pt") as file:
        assert file.metadata()["version"] == "2"
    assert_spectra_equal(Spectrum.load(tmp_path / "saved").merge(unmasked), whole)
    assert_spectra_equal(unmasked.merge(pickle.loads(pickle.dumps(masked))), whole)
    for other, message in ((Spectrum(groups=groups), "thresholds"), (Spectrum(groups=2), "s")):
        with pytest.raises(InputError, match=f"different \\w*{message}"):
            other.merge(whole)


def test_groups_and_channel_axes_must_agree_in_a_merge():
    with pytest.raises(InputError, match="different groups"):
        Spectrum().merge(Spectrum(groups=2))
    first, second = Spectrum(), Spectrum()
    for spectrum, axis in ((first, 1), (second, 2)):
        spectrum.update({"a": torch.ones(1, 3, 3)}, [True], axis, mask=[[1, 1, 0]])
    with pytest.raises(InputError, match="different positions in 'a'"):
        first.merge(second)
    with pytest.raises(InputError, match="earlier update"):
        first.update({"a": torch.ones(1, 3, 3)}, [True], 2, mask=[[1, 1, 0]])


@pytest.mark.parametrize("unit", ["element", "channel"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"mask": torch.ones(12, 4).bool()}, r"mask has shape \(4,\) per input"),
        ({"mask": torch.ones(12, 10).bool()}, r"mask has shape \(10,\) per input"),
        ({"mask": torch.ones(11, 5).bool()}, r"mask: expected shape \(12,\)"),
        ({"mask": torch.zeros(12, 5)}, "mask: expected bools or integers"),
        ({"failed": torch.zeros(12, 4).long(), "mask": None}, r"failed has shape \(4,\)"),
        ({"failed": torch.zeros(12, 4).long()}, "but failed has"),
        ({"failed": torch.full((12,), 3)}, "from 0 to 2, got 3"),
        ({"failed": torch.zeros(12)}, "integer group indices"),
        ({"channel_axis": 3}, "no channel_axis 3"),
        ({"channel_axis": {"b": 1}}, "one for layer 'a'"),
        ({"activations": {"a": np.ma.ones((12, 5, 7))}}, "masked array"),
        ({"activations": {"a": np.full((12, 5, 7), "x")}}, "array of numbers"),
    ],
)
def test_a_bad_argument_names_the_cause_and_changes_nothing(unit, change, message):
    tokens, failed, mask = make_tokens()
    arguments = {"activations": {"a": tokens}, "failed": failed, "channel_axis": -1, "mask": mask}
    spectrum = Spectrum(unit, groups=3)
    spectrum.update(**arguments)
    before = copy.deepcopy(spectrum)
    with pytest.raises(InputError, match=message):
        spectrum.update(**arguments | change)
    assert_spectra_equal(spectrum, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threshold": {"a": 0}}, "no entry for layer 'b'"),
        ({"threshold": {"a": 0, "b": 0, "c": 0}}, "unknown layer in threshold 'c'"),
        ({"threshold": {"a": 0, "b": [0, 0]}}, "2 thresholds .* 3 channels"),
        ({"threshold": {"a": 0, "b": np.nan}}, "finite"),
        ({"threshold": {"a": 0, "b": np.zeros((3, 1))}}, r"shape \(3, 1\)"),
        ({"threshold": [0, 0, 0]}, "dict from layer names"),
        ({"groups": 1}, "groups must be"),
        ({"groups": ["x", "x"]}, "distinct"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        Spectrum(**options).update(dict.fromkeys("ab", torch.ones(1, 3)), [True])


def test_a_masked_group_index_may_be_out_of_range(device):
    labels = torch.tensor([[0, -100, 2]], device=device)
    spectrum = Spectrum("channel", groups=3)
    spectrum.update({"a": torch.ones(1, 3, 4, device=device)}, labels, -1, mask=labels >= 0)
    assert (spectrum.group_sizes, spectrum.excluded) == ({0: 1, 1: 0, 2: 1}, 0)


def test_numpy_and_torch_values_name_groups_and_thresholds():
    spectrum = Spectrum(threshold=torch.tensor(0.5), groups=list(np.unique([7, 3, 5])))
    assert (spectrum.threshold, spectrum.groups) == (0.5, [3, 5, 7])
    spectrum.update({"a": torch.ones(3, 2)}, torch.tensor([0, 1, 2]))
    selected = spectrum.select_groups(np.array([3, 7]))
    assert (selected.passed, selected.failed) == (1, 2)


def test_merge_error_names_the_layer_whose_threshold_differs():
    first, second = (Spectrum(threshold={"a": np.zeros(500), "b": value}) for value in (0, 1))
    with pytest.raises(InputError, match=r"thresholds \('b'\): 0.0 and 1.0$"):
        first.merge(second)
