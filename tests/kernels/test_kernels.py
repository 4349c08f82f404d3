"""One body for every back end, against NumPy."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dnnfl_fast import InputError, Spectrum, kernels

DTYPES = [torch.float32, torch.float16, torch.bfloat16]
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "every second row": lambda x: x.repeat_interleave(2, 0)[::2],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "misaligned channels last": lambda x: LAYOUTS["misaligned"](x.movedim(1, -1)).movedim(-1, 1),
    "gaps": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "batch last": lambda x: x.movedim(0, -1).contiguous().movedim(-1, 0),
}
SHAPES = st.one_of(
    st.lists(st.integers(1, 13), min_size=1, max_size=4),
    st.sampled_from([[1023], [1024], [1025], [64, 9, 7], [3, 151, 151], [2600, 3, 9], [8, 9000]]),
)
BATCHES = st.tuples(
    st.integers(1, 9), st.sampled_from(DTYPES), st.sampled_from(list(LAYOUTS)), st.integers(0, 999)
)


def draw_tensor(shape, batch, device):
    """Values that include zeros of both signs, denormals and the thresholds themselves."""
    rows, dtype, layout, seed = batch
    random = np.random.default_rng(seed)
    special = [0.0, -0.0, 0.25, -0.3, torch.finfo(dtype).tiny / 4, -torch.finfo(dtype).tiny / 4]
    size = (rows, *shape)
    values = np.where(
        random.random(size) < 0.3, random.choice(special, size), random.normal(size=size)
    )
    tensor = torch.from_numpy(values).to(dtype)
    return LAYOUTS[layout](tensor.to(device)), tensor.double().numpy(), random.random(rows) < 0.4


@pytest.mark.parametrize("unit", ["element", "channel"])
@given(SHAPES, st.lists(BATCHES, min_size=1, max_size=3), st.sampled_from([0.0, -0.0, 0.25, -0.3]))
def test_counts_equal_numpy(backend, unit, shape, batches, threshold):
    spectrum = Spectrum(unit, threshold)
    expected = dict.fromkeys(["ef", "ep", "nf", "np"], 0)
    axes = (0,) if unit == "element" else (0, *range(2, len(shape) + 1))
    for batch in batches:
        tensor, values, failed = draw_tensor(shape, batch, backend)
        spectrum.update({"before": tensor[:, :1], "site": tensor}, failed)
        active = values > torch.tensor(threshold, dtype=tensor.dtype).item()
        for name, hits in (("e", active), ("n", ~active)):
            expected[name + "f"] += hits[failed].sum(axes)
            expected[name + "p"] += hits[~failed].sum(axes)
    for name, counts in expected.items():
        np.testing.assert_array_equal(getattr(spectrum["site"], name).cpu(), counts, strict=True)


@given(SHAPES, BATCHES, st.booleans())
def test_moments_equal_numpy(backend, shape, batch, squares):
    x, xs, _ = draw_tensor(shape, batch, backend)
    y, ys, _ = (x, xs, None) if squares else draw_tensor(shape, (*batch[:3], batch[3] + 1), backend)
    rows = kernels.view_as_rows("x", x)
    other = None if squares else kernels.view_as_rows("y", y, rows.order)
    totals = torch.zeros(len(x), 2, shape[0] + 3, dtype=torch.float64, device=backend)
    flags = torch.zeros(len(x), 1, dtype=torch.uint8, device=backend)
    kernels.sum_moments([kernels.Read(rows, 0, 2, other)], totals, flags)
    terms = np.stack([xs, xs * ys], 1).reshape(len(x), 2, shape[0], -1)
    error = np.abs(totals[:, :, 2:-1].cpu().numpy() - terms.sum(-1))
    assert (error <= 1e-5 * np.abs(terms).sum(-1) + 1e-30).all()
    assert not totals[:, :, :2].any() and not totals[:, :, -1].any() and not flags.any()


@given(SHAPES, BATCHES)
def test_sums_equal_numpy(backend, shape, batch):
    x, xs, _ = draw_tensor(shape, batch, backend)
    totals = torch.zeros(len(x), shape[0] + 3, dtype=torch.float64, device=backend)
    flags = torch.zeros(len(x), 1, dtype=torch.uint8, device=backend)
    kernels.sum_channels([kernels.Read(kernels.view_as_rows("x", x), 0, 2)], totals, flags)
    terms = xs.reshape(len(x), shape[0], -1)
    error = np.abs(totals[:, 2:-1].cpu().numpy() - terms.sum(-1))
    assert (error <= 1e-5 * np.abs(terms).sum(-1) + 1e-30).all()
    assert not totals[:, :2].any() and not totals[:, -1].any() and not flags.any()


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("threshold", [0.0, 1.5, -1.5, 1e-7, 1e9, -1e9])
def test_every_finite_16_bit_value(backend, dtype, threshold):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)
    values = values[values.isfinite()][None]
    spectrum = Spectrum(threshold=threshold)
    spectrum.update({"all": values.to(backend)}, [True])
    rounded = torch.tensor(threshold).to(dtype).item()
    np.testing.assert_array_equal(spectrum["all"].ef.cpu(), values[0].double().numpy() > rounded)


@pytest.mark.parametrize("unit", ["element", "channel"])
@pytest.mark.parametrize("rows", [256, 511, 70_000])
def test_counters_do_not_wrap(backend, unit, rows):
    values = torch.ones(rows, 5, device=backend)
    values[::3, 1] = 0
    spectrum = Spectrum(unit)
    for _ in range(2):
        spectrum.update({"site": values}, torch.arange(rows) > 0)
    full = 2 * (rows - 1)
    assert spectrum["site"].ef.tolist() == [full, full - 2 * ((rows - 1) // 3), full, full, full]
    assert spectrum["site"].ep.tolist() == [2, 0, 2, 2, 2]


@pytest.mark.parametrize("unit", ["element", "channel"])
@given(SHAPES, BATCHES, st.sampled_from(["nan", "-nan", "inf", "-inf"]), st.floats(0, 1))
def test_a_nonfinite_run_is_reported_and_left_out(backend, unit, shape, batch, poison, where):
    _, values, failed = draw_tensor(shape, batch, "cpu")
    clean = torch.from_numpy(values).to(backend, batch[1])
    clean[0].view(-1)[0] = torch.finfo(batch[1]).max
    dirty = clean.clone()
    dirty[-1].view(-1)[int(where * (values[0].size - 1))] = float(poison)
    spectrum, expected = Spectrum(unit), Spectrum(unit)
    spectrum.update({"clean": clean, "dirty": LAYOUTS[batch[2]](dirty)}, failed)
    expected.update({"clean": clean[:-1]}, failed[:-1])
    assert (spectrum.excluded, spectrum.nonfinite) == (1, {"dirty": 1})
    assert spectrum.passed + spectrum.failed == len(clean) - 1
    for name in ("ef", "ep", "nf", "np"):
        assert torch.equal(getattr(spectrum["dirty"], name), getattr(expected["clean"], name))


@pytest.mark.parametrize("unit", ["element", "channel"])
def test_many_sites_of_mixed_dtypes_in_one_update(backend, unit):
    sites = {f"s{i}": torch.randn(5, 7 * i + 1).to(backend, DTYPES[i % 7 == 0]) for i in range(170)}
    failed = torch.tensor([True, False, True, True, False], device=backend)
    spectrum = Spectrum(unit)
    spectrum.update(sites, failed)
    for name, values in sites.items():
        assert torch.equal(spectrum[name].ef, (values[failed] > 0).sum(0))


@pytest.mark.parametrize("unit", ["element", "channel"])
def test_offsets_past_32_bits(backend, unit):
    memory = torch.empty(2**31 + 4096, dtype=torch.float16, device=backend)
    values = memory.as_strided((2, 2048), (2**31 + 8, 1))
    values.copy_(torch.randn(2, 2048))
    spectrum = Spectrum(unit)
    spectrum.update({"far": values}, [False, True])
    assert torch.equal(spectrum["far"].ef, (values[1] > 0).long())


def evaluate_formula(name, ef, ep, failed, passed):
    with np.errstate(all="ignore"):
        scores = {
            "tarantula": (ef / failed) / (ef / failed + (ep / passed if passed else 0)),
            "ochiai": ef / np.sqrt(failed * (ef + ep)),
            "jaccard": ef / (failed + ep),
            "dstar": ef**2 / (ep + (failed - ef)),
        }[name]
    return np.where(ef == 0, 0, scores)


@given(
    st.lists(st.integers(1, 3000), min_size=1, max_size=4),
    st.integers(1, 40),
    st.sampled_from([1, 2, 7, 100, 20_000]),
    st.sampled_from([-2.5, 0.0, 1.0, 9.0]),
    st.integers(0, 999),
)
def test_scores_ranks_and_ties_equal_a_full_sort(backend, sizes, rows, k, threshold, seed):
    random = np.random.default_rng(seed)
    failed = (random.random(rows) < 0.5) | (np.arange(rows) == 0)
    values = random.normal(size=(rows, sum(sizes))).astype(np.float32)
    parts = torch.from_numpy(values).to(backend).split(sizes, 1)
    spectrum = Spectrum(threshold=threshold)
    spectrum.update({str(layer): part for layer, part in enumerate(parts)}, failed)
    ef, ep = (values[failed] > threshold).sum(0), (values[~failed] > threshold).sum(0)
    layers = np.repeat(np.arange(len(sizes)), sizes)
    starts = np.cumsum([0, *sizes])
    for name, top in spectrum.rankings(k).items():
        expected = evaluate_formula(name, ef, ep, failed.sum(), (~failed).sum())
        scores = torch.cat(list(spectrum.scores(name).values())).cpu()
        np.testing.assert_allclose(scores, expected, rtol=1e-13)
        expected = expected.round(11)
        best = np.argsort(-expected, kind="stable")[:k]
        assert [starts[int(s.layer)] + s.index[0] for s in top] == best.tolist()
        for position in {0, len(top) // 2, len(top) - 1}:
            suspect, neuron = top[position], best[position]
            above, same = expected > expected[neuron], expected == expected[neuron]
            own = layers == layers[neuron]
            assert (suspect.score, suspect.ties) == (scores[neuron], same.sum())
            assert suspect.rank == above.sum() + (same.sum() + 1) / 2
            assert suspect.layer_rank == above[own].sum() + (same[own].sum() + 1) / 2


@given(SHAPES, BATCHES.filter(lambda batch: batch[2] not in ("gaps", "every second row")))
def test_rectify_and_gate_equal_numpy(backend, shape, batch):
    x, xs, _ = draw_tensor(shape, batch, backend)
    gradient, gradients, _ = draw_tensor(shape, (*batch[:3], batch[3] + 1), backend)
    bits = kernels.rectify_in_place(x)
    kernels.gate_gradient(gradient, bits)
    np.testing.assert_array_equal(x.double().cpu(), np.maximum(xs, 0))
    np.testing.assert_array_equal(gradient.double().cpu(), np.where(xs > 0, gradients, 0))


@pytest.mark.parametrize("dtype", DTYPES)
def test_rectify_keeps_nan_and_gate_zeroes_its_gradient(backend, dtype):
    values = np.array([np.nan, -np.nan, np.inf, -np.inf, -1, 2])
    x = torch.from_numpy(values).to(backend, dtype)
    gradient = torch.full_like(x, torch.inf)
    kernels.gate_gradient(gradient, kernels.rectify_in_place(x))
    np.testing.assert_array_equal(x.double().cpu(), np.maximum(values, 0))
    np.testing.assert_array_equal(gradient.double().cpu(), np.where(values > 0, np.inf, 0))


def test_in_place_kernels_reject_non_dense_tensors():
    for tensor in (torch.ones(4, 4)[:, ::2], torch.ones(1).expand(9)):
        with pytest.raises(InputError, match="gaps or overlap"):
            kernels.rectify_in_place(tensor)
    with pytest.raises(InputError, match="bits"):
        kernels.gate_gradient(torch.ones(2000), kernels.rectify_in_place(torch.ones(5)))


WIDTHS = st.one_of(st.integers(1, 200), st.sampled_from([256, 2049, 9000, 16384]))
LAYERS = st.lists(WIDTHS, min_size=1, max_size=6)


def draw_neurons(width, rows, seed, device):
    """A tensor and its array, with many ties."""
    tensor, values, _ = draw_tensor([width], (rows, torch.float32, "contiguous", seed), device)
    return tensor, values


def split_into_layers(tensor, widths):
    """Some are views, and some have memory of their own."""
    parts = tensor.split(widths, 1)
    return kernels.Values([part.clone() if n % 2 else part for n, part in enumerate(parts)])


def unpack_bits(words):
    return np.unpackbits(words.cpu().numpy().view(np.uint8), axis=-1, bitorder="little") > 0


@given(LAYERS, st.integers(1, 9), st.sampled_from(["high", "low", "both"]), st.integers(0, 999))
def test_exceeding_equals_numpy(backend, widths, rows, sides, seed):
    x, xs = draw_neurons(width := sum(widths), rows, seed, backend)
    x = split_into_layers(x, widths)
    (high, low), (highs, lows) = draw_neurons(width, 2, seed + 1, backend)
    marks = kernels.mark_exceeding(
        x, None if sides == "low" else high, None if sides == "high" else low
    )
    parts = {"high": [xs > highs], "low": [xs < lows], "both": [xs > highs, xs < lows]}[sides]
    expected = np.hstack([np.pad(part, ((0, 0), (0, -width % 64))) for part in parts])
    np.testing.assert_array_equal(unpack_bits(marks.data), expected)
    assert not x.nonfinite.any()


@given(LAYERS, st.integers(1, 9), st.sampled_from([1, 3, 1000, 32767]), st.integers(0, 999))
def test_sections_equal_numpy(backend, widths, rows, count, seed):
    values = (
        np.random.default_rng(seed).integers(-9, 9, (rows + 2, sum(widths))).astype(np.float32) / 7
    )
    values[:2].sort(0)
    low, high, *_ = tensor = torch.from_numpy(values).to(backend)
    lows, highs, *_ = xs = values.astype(np.float64)
    places = np.floor(count * (xs - lows) / np.where(highs > lows, highs - lows, 1))
    expected = np.where((lows <= xs) & (xs <= highs), np.minimum(places, count - 1), -1)
    np.testing.assert_array_equal(
        kernels.mark_sections(split_into_layers(tensor, widths), low, high, count).data.cpu(),
        expected,
    )


@given(st.lists(WIDTHS, min_size=1, max_size=9), st.integers(1, 9), st.integers(1, 5))
def test_top_neurons_equal_a_stable_sort(backend, widths, rows, count):
    x, xs = draw_neurons(sum(widths), rows, count, backend)
    starts = np.cumsum([0, *widths])
    expected = np.full((rows, len(widths), count), -1)
    for layer, (start, stop) in enumerate(itertools.pairwise(starts)):
        best = start + np.argsort(-xs[:, start:stop], kind="stable")[:, :count]
        expected[:, layer, : best.shape[1]] = best
    found = kernels.mark_top_neurons(split_into_layers(x, widths), count).data
    np.testing.assert_array_equal(found.cpu(), expected.reshape(rows, -1))


@given(LAYERS, st.sampled_from(["nan", "-nan", "inf", "-inf"]), st.floats(0, 1))
def test_mark_kernels_flag_nonfinite_rows(backend, widths, poison, where):
    x = torch.full((3, sum(widths)), torch.finfo(torch.float32).max, device=backend)
    x[1, int(where * (sum(widths) - 1))] = float(poison)
    for kernel, *more in [
        (kernels.mark_exceeding, x[0]),
        (kernels.mark_sections, -x[0], x[0], 9),
        (kernels.mark_top_neurons, 2),
    ]:
        kernel(values := split_into_layers(x, widths), *more)
        assert values.nonfinite.tolist() == [False, True, False]


def draw_marks(form, rows, columns, share, seed, device):
    """Marks, and the same as a matrix of inputs by items."""
    random = np.random.default_rng(seed)
    if form == "bits":
        hit = random.random((rows, columns * 64)) < share * random.random((rows, 1))
        data = np.packbits(hit, axis=1, bitorder="little").view(np.int64)
        return kernels.Marks(torch.from_numpy(data).to(device), columns * 64), hit
    span, stride = columns * 7, 7 * (form == "sections")
    if stride:
        data = random.integers(0, stride, (rows, columns), dtype=np.int16)
    else:
        data = np.stack([random.permutation(span)[:columns] for _ in range(rows)]).astype(np.int32)
    data[random.random(data.shape) > share] = -1
    row, column = np.nonzero(data >= 0)
    hit = np.zeros((rows, span), bool)
    hit[row, column * stride + data[row, column]] = True
    return kernels.Marks(torch.from_numpy(data).to(device), span, stride), hit


@pytest.mark.parametrize("form", ["bits", "sections", "ids"])
@given(
    st.integers(1, 30),
    st.sampled_from([1, 9, 63, 64, 300, 2100, 4200]),
    st.sampled_from([0, 0.01, 0.5, 1]),
    st.integers(0, 999),
)
def test_covering_in_order_and_greedily_equal_numpy(backend, form, rows, columns, share, seed):
    marks, hit = draw_marks(form, rows, columns, share, seed, backend)
    covered = torch.zeros(kernels.count_words(marks.span), dtype=torch.int64, device=backend)
    totals, gains = kernels.cover_items(marks, covered)
    np.testing.assert_array_equal(totals.cpu(), hit.sum(1))
    np.testing.assert_array_equal(gains.cpu().cumsum(0), np.logical_or.accumulate(hit).sum(1))
    np.testing.assert_array_equal(unpack_bits(covered).nonzero(), hit.any(0).nonzero())
    assert not kernels.cover_items(marks, covered)[1].any()
    picks, added = [], []
    while hit.any():
        picks.append(hit.sum(1).argmax())
        added.append(hit.sum(1).max())
        hit = hit[:, ~hit[picks[-1]]]
    assert [part.tolist() for part in kernels.select_greedily(marks, totals)] == [picks, added]


def test_greedy_selection_resumes_across_kernel_calls(backend, monkeypatch):
    marks, hit = draw_marks("sections", 40, 65, 0.5, 0, backend)
    totals = torch.from_numpy(hit.sum(1)).to(backend)
    at_once, _ = kernels.select_greedily(marks, totals)
    monkeypatch.setattr(kernels.coverage, "_MARKS_PER_CALL", 0)
    assert len(at_once) > 9 and torch.equal(kernels.select_greedily(marks, totals)[0], at_once)
