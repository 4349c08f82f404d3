"""A repair from end to end: split the inputs, diagnose, search, and evaluate on held-out inputs."""

import copy
import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dnnfl_fast import diagnosis, models
from dnnfl_fast.diagnosis.cases import (
    Cases,
    convert_to_class_tests,
    count_macs,
    drop_nonfinite_inputs,
    get_task_name,
)
from dnnfl_fast.diagnosis.findings import DiagnosedSuspect, Finding
from dnnfl_fast.diagnosis.sampling import sample_cases
from dnnfl_fast.diagnosis.screen.batch_dependence import EVALUATION_MODE
from dnnfl_fast.diagnosis.slices.search import find_slices
from dnnfl_fast.diagnosis.slices.verdict import diagnose_slices
from dnnfl_fast.diagnosis.strict_tests import apply_strict_tests
from dnnfl_fast.diagnosis.units import get_requested_layers
from dnnfl_fast.errors import InputError, require_count
from dnnfl_fast.graph.units import find_unit_groups, get_model_state
from dnnfl_fast.harness import Harness, Options, open_harness, refuse_options
from dnnfl_fast.oracles import Labels, Reference
from dnnfl_fast.oracles.single_model import Metamorphic
from dnnfl_fast.repairs import remedies
from dnnfl_fast.repairs.reference import plan_restoration
from dnnfl_fast.repairs.result import RemedyOutcome, Repair
from dnnfl_fast.repairs.slices import SliceRepairer, log_all_inputs
from dnnfl_fast.repairs.targets import Location, Suspects, TensorLocator, parse_locations
from dnnfl_fast.runtime import ParameterEdit
from dnnfl_fast.significance import count_fixed_and_broken, is_significant_gain
from dnnfl_fast.tasks import Classification
from dnnfl_fast.training import Rows, TensorValues

_MIN_INPUT_COUNT = 20
_MIN_STEPS, _MAX_STEPS, _MAC_BUDGET = 30, 300, 1e11
# The first learning rate of a search: the fewer the weights, the further each must move.
_CHANNEL_RATE, _LAYER_RATE, _MODEL_RATE = 0.06, 0.01, 0.004
_LABELS_CAVEAT = " If it is the labels of these two classes that are swapped, fix those instead."


class Repairer:
    """A repair's validated arguments: see `dnnfl_fast.repair`."""

    def __init__(
        self, suspects: Suspects | None, steps: int | None, seed: int, baselines: bool
    ) -> None:
        if suspects is not None:
            parse_locations(suspects)
        if steps is not None:
            require_count("steps", steps)
        require_count("seed", seed, least=0)
        self._suspects, self._steps, self._baselines = suspects, steps, baselines
        self._seed = int(seed) % (1 << 63)

    def __call__(self, model: nn.Module, data: Any, options: Options) -> Repair:
        refuse_options(options, "repair")
        if self._suspects is not None and options.get("layers") is not None:
            raise InputError(
                "layers selects where to look for suspects, so give one or the other, got both"
            )
        model = models.unwrap_model(model)
        originals, saved = get_model_state(model), model.state_dict(keep_vars=True)
        with open_harness(model, data, options, all_outputs=True) as harness:
            borrowed = {
                originals[key]: t for key, t in get_model_state(model).items() if key in originals
            }
            result, weights = self._run(harness, {new: old.dtype for old, new in borrowed.items()})
        if weights is None:
            return result
        state = copy.copy(saved)  # With its metadata, which holds the modules' versions.
        for key, old in saved.items():
            if isinstance(old, Tensor):
                state[key] = old.detach().to("cpu", copy=True)
                if (current := borrowed.get(old)) is not None and current in weights:
                    # Under another precision, the unchanged elements must keep their bits.
                    changed = (weights[current] != current).cpu()
                    state[key] = weights[current].to(state[key]).where(changed, state[key])
        return replace(result, state_dict=state)

    def _run(
        self, harness: Harness, dtypes: dict[Tensor, torch.dtype]
    ) -> tuple[Repair, TensorValues | None]:
        """`dtypes` holds the checkpoint's dtype for each tensor of the borrowed model."""
        locator = TensorLocator(harness.model, find_unit_groups(harness.model, harness.trace))
        if self._suspects is not None:
            locator.find_rows(parse_locations(self._suspects))
        create_slice_repairer = partial(
            SliceRepairer, harness, locator, dtypes=dtypes, steps=self._steps, seed=self._seed
        )
        has_only_relations = all(isinstance(oracle, Metamorphic) for oracle in harness.oracles)
        if self._suspects is None and harness.options.get("oracle") and has_only_relations:
            log_all_inputs(harness)
            if (slices := find_slices(harness)) and slices[0].confirmed:
                return create_slice_repairer(slices[0]).run(self._baselines)
        sample = apply_strict_tests(harness, _sample_labeled_cases(harness))
        quarter = len(sample) // 4
        cases, diagnosed = _select_tests(harness, sample, quarter), sample[quarter:]
        held_out, validation = cases[:quarter], cases[quarter : 2 * quarter]
        train = cases[2 * quarter :]
        affordable = int(_MAC_BUDGET / count_macs(harness.trace) / remedies.BATCH_SIZE)
        steps = int(self._steps or min(max(affordable, _MIN_STEPS), _MAX_STEPS))
        tester = _HeldOutTester(harness, held_out, dtypes)
        result = Repair(
            summary="",
            verdict=None,
            suspects=[],
            inputs={"training": len(train), "validation": quarter, "held_out": quarter},
            steps=steps,
            before=_compute_pass_rate(tester.failures),
            loss_before=float(tester.losses.mean()),
            metric="pass rate" if cases.classes is None else "accuracy",
            task=get_task_name(harness) if cases.classes is None else Classification.name,
            notes=harness.notes,
            skipped=harness.skipped,
        )
        restoration = None
        if self._suspects is None:
            log_all_inputs(harness)
            finding = _diagnose_like_localize(harness, diagnosed, sample)
            finding, slices = diagnose_slices(harness, diagnosed, finding)
            if finding.is_from_slice:
                return create_slice_repairer(slices[0]).run(self._baselines)
            result = replace(result, verdict=finding.verdict, summary=finding.summary)
            if not (confirmed := _select_suspects(finding)):
                if finding.verdict == "unlocalized" and not sample.find_failures().any():
                    summary = f"None of {len(sample):,} sampled inputs failed."
                    result = replace(result, verdict="no-failures", summary=summary)
                elif finding.verdict == "localized":
                    summary = f"{finding.summary} Change the code: no weights can undo that."
                    result = replace(result, summary=summary)
                return result, None
            suspects = [s for s in confirmed if locator.has_weights(*parse_locations([s]))]
            requested = None
            if harness.options.get("layers") is not None:
                requested = get_requested_layers(harness, locator.groups)
                suspects = [suspect for suspect in suspects if suspect.layer in requested]
            if restoration := plan_restoration(finding.comparison, requested):
                if not restoration.edit.values and restoration.remainder:
                    return replace(result, summary=restoration.remainder.strip()), None
                suspects = [suspect for suspect in suspects if suspect.edit]
            if not suspects:
                summary = f"{finding.summary.rstrip('.')}. It has no weights that may be changed."
                return replace(result, summary=summary), None
            locations, edits = parse_locations(suspects), _list_edits(suspects)
            rows = locator.find_rows(locations)
        else:
            locations, edits = parse_locations(self._suspects), _list_edits(self._suspects)
            rows = locator.find_rows(locations)
            if not edits:
                edits = _list_edits(diagnosis.diagnose(harness, diagnosed).suspects)
                edits = [edit for edit in edits if locator.is_within(edit, rows)]
        if reference := harness.reference:
            edits += filter(None, [locator.create_restoring_edit(rows, reference.model)])

        rate = _LAYER_RATE if any(each.channel is None for each in locations) else _CHANNEL_RATE
        baselines: dict[str, tuple[Rows, float]] = {}
        if self._baselines:
            if controls := locator.sample_controls(locations, self._seed):
                harness.notes["random units"] = _format_locations(controls)
                baselines["random_units"] = locator.find_rows(controls), rate
            baselines["fine_tuning"] = locator.find_rows([Location("", None)]), _MODEL_RATE
        search_count = len(baselines) + (restoration is None)
        progress = _create_progress_counter(harness, remedies.RUN_COUNT * search_count)
        search = remedies.RemedySearch(
            harness, locator, train, validation, steps, self._seed, progress
        )
        if restoration:
            remedy = restoration.create_remedy(harness.model)
        else:
            remedy = search.find_remedy(rows, rate, edits)
        outcome, is_better, is_significant = tester.test_remedy(remedy)
        rate_name = "top-class agreement" if isinstance(sample.oracle, Reference) else "accuracy"
        summary = _format_summary(result, locations, outcome, rate_name, is_better, is_significant)
        summary += restoration.remainder if restoration else ""
        result = replace(
            result,
            summary=summary + _LABELS_CAVEAT * (result.verdict == "labels"),
            suspects=locations,
            outcome=outcome,
            baselines={
                name: tester.test_remedy(search.find_remedy(*arguments))[0]
                for name, arguments in baselines.items()
            },
        )
        return result, remedy.weights if is_better else None


class _HeldOutTester:
    """Runs the model itself on held-out cases, with weights in the checkpoint's dtypes."""

    def __init__(self, harness: Harness, cases: Cases, dtypes: dict[Tensor, torch.dtype]) -> None:
        self._cases, self._dtypes = cases, dtypes
        self._network = remedies.create_network(harness, cases, (), exact=True)
        self.failures, self.losses = self._run({})

    def test_remedy(self, remedy: remedies.Remedy) -> tuple[RemedyOutcome, bool, bool]:
        """Return the outcome, whether it is an improvement, and whether that is significant."""
        stored = {old: new.to(self._dtypes[old]).to(old) for old, new in remedy.weights.items()}
        failures, losses = self._run(stored) if stored else (self.failures, self.losses)
        fixed, broken = count_fixed_and_broken(self.failures, failures)
        pass_rate, loss = _compute_pass_rate(failures), float(losses.mean())
        outcome = RemedyOutcome(remedy.actions, pass_rate, fixed, broken, remedy.rate, loss)
        is_better, is_significant = fixed > broken, is_significant_gain(fixed, broken)
        if self._cases.classes is None:
            # A tolerance can be so tight that even a much smaller error fails.
            gains = self.losses - losses
            is_loss_lower = bool(gains.mean() > 2 * gains.std() / math.sqrt(len(gains)))
            is_better = (is_better and bool(gains.sum() > 0)) or (fixed >= broken and is_loss_lower)
            is_significant |= is_loss_lower
        return outcome, is_better, is_significant

    def _run(self, weights: TensorValues) -> tuple[Tensor, Tensor]:
        cases, outputs = self._cases, self._network.compute_outputs(weights)
        return cases.find_failures(outputs), remedies.compute_capped_losses(cases, outputs)


def _diagnose_like_localize(harness: Harness, cases: Cases, sample: Cases) -> Finding:
    """Diagnose `cases`. If that confirms nothing, but the whole `sample` does, return the latter.

    Otherwise a fault that `localize` has just confirmed could get no repair.
    """
    finding = diagnosis.diagnose(harness, cases)
    if finding.verdict not in ("anomalous", "unlocalized") or harness.reference:
        return finding
    if (whole := diagnosis.diagnose(harness, sample)).verdict != "localized":
        return finding
    harness.notes["diagnosis"] = "it needed the held-out inputs to confirm the suspects"
    return whole


def _select_suspects(finding: Finding) -> list[DiagnosedSuspect]:
    """Select the confirmed suspects or, of an anomaly, the first. Weights cannot mend a mode."""
    if finding.verdict == "anomalous":
        return finding.suspects[:1]
    confirmed = (suspect for suspect in finding.suspects if suspect.confirmed)
    return [s for s in confirmed if not (s.trial and s.trial.action == EVALUATION_MODE)]


def _sample_labeled_cases(harness: Harness) -> Cases:
    if not any(isinstance(oracle, Labels | Reference) for oracle in harness.oracles):
        names = ", ".join(repr(oracle.name) for oracle in harness.oracles)
        raise InputError(
            "repair needs each input's target: give labeled data or a reference, with oracle "
            f"'labels' or 'reference', got oracle {names}"
        )
    cases = drop_nonfinite_inputs(sample_cases(harness))
    if (count := len(cases) if cases.oracle else 0) < _MIN_INPUT_COUNT:
        raise InputError(
            f"repair needs at least {_MIN_INPUT_COUNT} finite inputs of one shape, with finite "
            f"targets and outputs that fit in memory, but the sample has {count}"
        )
    return cases


def _select_tests(harness: Harness, cases: Cases, quarter: int) -> Cases:
    """Test a classifier against its reference's top class, unless too few classes differ."""
    class_cases = convert_to_class_tests(harness, cases)
    held_out, validation = class_cases[: 2 * quarter].find_failures().split(quarter)
    return class_cases if held_out.any() and validation.any() else cases


def _list_edits(suspects: Suspects) -> list[ParameterEdit]:
    """List the suspects' distinct edits. Two swapped units share one."""
    edits = (s.edit for s in suspects if isinstance(s, DiagnosedSuspect))
    return list(dict.fromkeys(edit for edit in edits if edit))


def _create_progress_counter(harness: Harness, total: int) -> Callable[[], None]:
    report, counter = harness.options.get("progress") or (lambda *_: None), itertools.count()
    report(next(counter), total)
    return lambda: report(next(counter), total)


def _compute_pass_rate(failures: Tensor) -> float:
    return int((~failures).sum()) / len(failures)


def _format_locations(locations: list[Location]) -> str:
    omitted = f" and {len(locations) - 3} more" if len(locations) > 3 else ""
    return ", ".join(map(str, locations[:3])) + omitted


def _format_summary(
    result: Repair,
    locations: list[Location],
    outcome: RemedyOutcome,
    rate_name: str,
    is_better: bool,
    is_significant: bool,
) -> str:
    if not outcome.actions:
        return f"No change to {_format_locations(locations)} helped on the validation inputs."
    count = result.inputs["held_out"]
    effect = (
        f"the {rate_name} on {count:,} held-out inputs from {result.before:.1%} to "
        f"{outcome.accuracy:.1%}"
        if result.metric == "accuracy"
        else f"the failures on {count:,} held-out inputs from {1 - result.before:.1%} to "
        f"{1 - outcome.accuracy:.1%}, and the loss from {result.loss_before:.3g} to "
        f"{outcome.loss:.3g}"
    )
    actions = ", then ".join(outcome.actions)
    summary = f"Changing {_format_locations(locations)} ({actions}) takes {effect}"
    if not is_better:
        return f"{summary}, so it is not offered."
    return f"{summary}." if is_significant else f"{summary}. A gain this small may be chance."
