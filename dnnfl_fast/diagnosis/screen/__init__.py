"""The screen: faults that make every other measurement meaningless, and so are checked first."""

from dataclasses import replace

from dnnfl_fast.diagnosis.cases import Cases, drop_nonfinite_inputs
from dnnfl_fast.diagnosis.findings import Finding
from dnnfl_fast.diagnosis.screen.batch_dependence import detect_batch_dependence
from dnnfl_fast.diagnosis.screen.nonfinite import detect_nonfinite_values
from dnnfl_fast.harness import Harness

__all__ = ["run_screen"]


def run_screen(harness: Harness, cases: Cases) -> Finding | None:
    """Detect non-finite values, and outputs that are random or depend on the batch.

    Non-finite inputs are the verdict only if they are at least half of the failures, or of the
    inputs if `cases` has no oracle. Fewer would hide a fault in the model.
    """
    finite = drop_nonfinite_inputs(cases)
    finding = detect_nonfinite_values(harness, finite) or detect_batch_dependence(harness, finite)
    if not (nonfinite_count := len(cases) - len(finite)):
        return finding
    summary = f"{nonfinite_count:,} of {len(cases):,} sampled inputs hold NaN or infinity."
    if finding:
        return replace(finding, summary=f"{finding.summary} In addition, {summary}")
    failure_count = int(finite.find_failures().sum()) if finite.oracle else len(finite)
    return Finding("inputs", summary, []) if nonfinite_count >= failure_count else None
