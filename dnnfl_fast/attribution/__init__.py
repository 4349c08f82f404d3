"""Attributing a prediction to its input: Integrated Gradients, and concept masks."""

from dnnfl_fast.attribution.gradients import (
    STEPS,
    Attribution,
    attribute,
    integrated_gradients,
    require_steps,
)
from dnnfl_fast.attribution.integrator import Integrator
from dnnfl_fast.attribution.masks import concept_masks, find_salient_pixels, iou, smooth_masks

__all__ = [
    "STEPS",
    "Attribution",
    "Integrator",
    "attribute",
    "concept_masks",
    "find_salient_pixels",
    "integrated_gradients",
    "iou",
    "require_steps",
    "smooth_masks",
]
