"""The public functions."""

from collections.abc import Mapping
from typing import Any, Unpack

from torch import nn

from dnnfl_fast import kernels
from dnnfl_fast.diagnosis import (
    DeepSbfl,
    Localization,
    deep_sbfl,
    localize_automatically,
    rank_spectrum,
)
from dnnfl_fast.diagnosis.failure_examples import attach_failure_examples
from dnnfl_fast.diagnosis.slices.details import attach_input_results
from dnnfl_fast.diagnosis.slices.search import start_input_log
from dnnfl_fast.errors import InputError, make_unknown_name_error, require_count
from dnnfl_fast.graph import select_sites
from dnnfl_fast.harness import Harness, Options, accumulate, open_harness
from dnnfl_fast.harness.failures import FailureSampler
from dnnfl_fast.importers import ImportedModel
from dnnfl_fast.repairs import Repair, Repairer, Suspects
from dnnfl_fast.repairs.quantization import repair_quantization
from dnnfl_fast.repairs.quantization_result import QuantizationRepair
from dnnfl_fast.spectra import Spectrum
from dnnfl_fast.spectra.thresholds import Threshold

METHODS = ("auto", *kernels.FORMULAS, *deep_sbfl.METHODS)


def collect(
    model: nn.Module,
    data: Any,
    *,
    unit: str = "element",
    threshold: Threshold = 0.0,
    **options: Unpack[Options],
) -> Spectrum:
    """Count how often each neuron is active in failing and in passing runs.

    Args:
        model: It runs in eval mode, and is not modified.
        data: A directory, an .npz file, a Dataset, a DataLoader, (inputs, labels), or inputs.
        unit: What a neuron is: "element", "channel" or "layer".
        threshold: A neuron is active above this value. A dict gives each layer a number, or an
            array with one per channel.
        **options: See docs/python.md. The default `oracle` is the `reference` if one is given, else
            the labels, else the metamorphic relations. `task` is inferred by default.

    Returns:
        The counts.
    """
    spectrum = Spectrum(unit, threshold)
    with open_harness(model, data, options, all_outputs=True) as harness:
        _collect_counts(spectrum, harness)
    return spectrum


def localize(
    model: nn.Module,
    data: Any,
    *,
    method: str = "auto",
    unit: str = "channel",
    threshold: float = 0.0,
    top: int = 100,
    exponent: float = deep_sbfl.EXPONENT,
    negatives: str = "move",
    pictures: bool = True,
    **options: Unpack[Options],
) -> Localization:
    """Diagnose the model, or rank its neurons by a formula.

    Args:
        model: It runs in eval mode, and is not modified.
        data: Any kind of data that `collect` takes.
        method: "auto" for the diagnosis, or the name of a formula or a Deep-SBFL variant.
        unit: "channel", "layer" or "element". Elements have no weights of their own, so "auto"
            ranks them by Ochiai.
        threshold: A neuron is active above this value.
        top: The number of suspects to return.
        exponent: For Deep-SBFL.
        negatives: For Deep-SBFL's backward variant: how negative contributions count.
        pictures: Whether the result keeps a sample of the failing inputs for its report.
        **options: The options of `collect`.

    Returns:
        The verdict and the suspects.
    """
    if method not in METHODS:
        raise make_unknown_name_error("method", method, METHODS)
    require_count("top", top)
    if isinstance(threshold, Mapping):
        raise InputError("localize takes one threshold; for thresholds by layer, use collect")
    is_ineffective = {
        "threshold": threshold != 0 and method in deep_sbfl.METHODS,
        "exponent": exponent != deep_sbfl.EXPONENT and method not in deep_sbfl.METHODS,
        "negatives": negatives != "move" and method != deep_sbfl.BACKWARD,
    }
    for name in filter(is_ineffective.get, is_ineffective):
        raise InputError(f"{name} has no effect on method {method!r}")
    scoring = DeepSbfl(method, unit, exponent, negatives) if method in deep_sbfl.METHODS else None
    spectrum = Spectrum(unit, threshold)
    # Deep-SBFL propagates relevance from the main output alone.
    with open_harness(model, data, options, all_outputs=scoring is None) as harness:
        harness.failure_sampler = FailureSampler(keep=pictures)
        if scoring:
            start_input_log(harness)
            result = scoring.rank(scoring.collect(harness), top, harness.notes)
        # Weights, and so faults, belong to channels; single elements can only be ranked.
        elif method == "auto" and unit != "element":
            result = localize_automatically(harness, spectrum, top)
        else:
            start_input_log(harness)
            _collect_counts(spectrum, harness)
            result = rank_spectrum(
                spectrum, "ochiai" if method == "auto" else method, top, harness.notes
            )
        return attach_input_results(harness, attach_failure_examples(harness, result), pictures)


def repair(
    model: nn.Module,
    data: Any,
    suspects: Suspects | None = None,
    *,
    steps: int | None = None,
    seed: int = 0,
    baselines: bool = True,
    max_drop: float | None = None,
    **options: Unpack[Options],
) -> Repair | QuantizationRepair:
    """Find new weights for the suspects, and return them only if they help on held-out inputs.

    Args:
        model: It is not modified.
        data: Any kind of data that `collect` takes, with labels unless a `reference` is given.
        suspects: `Suspect`s or (layer, index) pairs. By default, those that a diagnosis confirms.
        steps: The length of each training run.
        seed: Seeds the random choices.
        baselines: Whether to spend the same budget on random units and on all weights too.
        max_drop: For a quantized model, whose `reference` is the float model: change its
            quantizers, not its weights, until at most this fraction of the inputs is lost.
        **options: The options of `collect`.

    Returns:
        A `Repair`: the new weights and their effect on the held-out inputs. With `max_drop`, a
        `QuantizationRepair`.
    """
    if max_drop is not None:
        if suspects is not None or steps is not None:
            raise InputError("max_drop trains nothing, so suspects and steps do not apply")
        return repair_quantization(model, data, max_drop, options)
    if isinstance(model, ImportedModel) and model.is_quantized:
        raise InputError("a quantized export is repaired to a target: set max_drop (--max-drop)")
    return Repairer(suspects, steps, seed, baselines)(model, data, options)


def _collect_counts(spectrum: Spectrum, harness: Harness) -> None:
    sites = select_sites(harness.model, harness.trace, harness.options.get("layers"))
    accumulate(harness, sites, spectrum)
