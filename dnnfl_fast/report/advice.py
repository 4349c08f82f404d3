"""The next step for each verdict of a localization."""

from dnnfl_fast.diagnosis import Localization
from dnnfl_fast.diagnosis.findings import DiagnosedSuspect, format_location
from dnnfl_fast.diagnosis.quantizers import QuantizerSuspect
from dnnfl_fast.diagnosis.screen.batch_dependence import EVALUATION_MODE
from dnnfl_fast.diagnosis.symptoms import CHANCE_LEVEL
from dnnfl_fast.report.reference import format_comparison_advice
from dnnfl_fast.report.slices import format_slice_advice, is_slice_in_summary

_CHECK_BASICS = "check the weights, the preprocessing and the labels first."
_BY_VERDICT = {
    "inputs": "Fix the inputs or their preprocessing, not the weights, and run again.",
    "labels": "Put the labels in the model's order, with `--classes FILE`, and run again. If the "
    "labels are right, reorder the outputs of the last layer.",
    "no-failures": "These tests show nothing to fix. To test further, add data, tighten the "
    "thresholds, or try another `--oracle`.",
    "ranked": "A formula ranks the units of a healthy model too, so these are unconfirmed. For a "
    "verdict with evidence, run `dnnfl localize` on channels with `--method auto`.",
}


def format_advice(result: Localization) -> str:
    """Return the next step for the verdict of `result`."""
    if result.suspects and isinstance(result.suspects[0], QuantizerSuspect):
        return (
            "Run `dnnfl repair` on the same model, data and reference, with a target such as "
            "`--max-drop 0.01`. It removes or narrows the fewest quantizers that meet it."
        )
    if is_slice_in_summary(result):
        return format_slice_advice(result)
    if result.verdict == "localized":
        return format_comparison_advice(result.comparison) or _format_repair_advice(result)
    if result.verdict == "anomalous":
        return _format_anomaly_advice(result)
    if result.verdict != "unlocalized":
        return _BY_VERDICT.get(result.verdict, "")
    if not result.failed and result.spectrum.excluded:
        return "Find where NaN or infinity arises: the page lists the layers, earliest first."
    if not result.passed and "reference" in result.tests and "tolerance" in result.notes:
        return (
            "Every output differs from the reference's by more than the tolerance. If the models "
            "should only predict alike, as after fine-tuning, name the task with `--task`."
        )
    if not result.passed:
        return f"Every test fails: {_CHECK_BASICS}"
    if CHANCE_LEVEL in result.summary:
        return f"The outputs are unrelated to the labels: {_CHECK_BASICS}"
    if "reference" in result.tests:
        return "No single part explains the difference. Begin with the first suspects."
    return (
        "Change no weights on this evidence: a healthy model gets this verdict too. Look for a "
        "pattern in the failures, or compare with a version that worked, using `--reference`."
    )


def _format_anomaly_advice(result: Localization) -> str:
    advice = (
        "Check that the checkpoint was loaded whole, and that the first suspect is as you "
        "intended. A version that worked, given as `--reference`, would confirm a fault."
    )
    if "labels" not in result.tests:
        return f"{advice} So might labels, which let the diagnosis try edits."
    return f"{advice} `dnnfl repair` tries to retrain the first suspect."


def _format_repair_advice(result: Localization) -> str:
    best = result.suspects[0]
    location = format_location(best.layer, best.index)
    if isinstance(best, DiagnosedSuspect) and not (best.edit or best.trial):
        return f"Inspect {location}, and restore it from a checkpoint that worked if you have one."
    if isinstance(best, DiagnosedSuspect) and best.trial and best.trial.action == EVALUATION_MODE:
        return "Pass `training=self.training` to that call, so that `eval()` turns it off."
    if "labels" not in result.tests and "reference" not in result.tests:
        return f"Inspect {location}. To repair it, give `dnnfl repair` labels or a reference."
    given = "model, data and reference" if "reference" in result.tests else "model and data"
    return (
        f"Run `dnnfl repair` on the same {given}. It changes only what is confirmed here, and "
        "offers the result only if it helps on held-out inputs."
    )
