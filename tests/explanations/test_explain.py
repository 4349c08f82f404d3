import csv
import json

import numpy as np
import pytest
import torch
from captum.attr import IntegratedGradients
from scipy import stats
from torch import nn
from torch.nn import functional as F

import dnnfl_fast as dnnfl
from dnnfl_fast import InputError, Relation
from dnnfl_fast.attribution import Integrator
from dnnfl_fast.cli import main
from dnnfl_fast.explanations import PairCounts, Proportion, explain
from dnnfl_fast.oracles import RELATIONS, HiddenDefects
from dnnfl_fast.report.page import Gallery
from tests import networks
from tests.attribution.test_masks import by_scikit_image


class CornerDetector(nn.Module):
    """Predicts class 1 if one of the given 8 × 8 corners of a 16 × 16 image is bright."""

    def __init__(self, *corners):
        super().__init__()
        window = torch.zeros(16, 16)
        for top, left in corners:
            window[top : top + 8, left : left + 8] = 1
        self.register_buffer("window", window)
        self.relu = nn.ReLU()

    def forward(self, x):
        light = (self.relu(x) * self.window).sum((1, 2, 3))
        return torch.stack([light * 0 + 1, light], 1)


def create_images(*images):
    """An image for each list of corners, with a bright square in those."""
    pixels = torch.zeros(len(images), 1, 16, 16)
    for image, corners in zip(pixels, images, strict=True):
        for top, left in corners:
            image[:, top + 2 : top + 6, left + 2 : left + 6] = 0.7
    return pixels


NW, NE, SW, SE = (0, 0), (0, 8), (8, 0), (8, 8)
# Rotation moves NE to NW. These give a violation, a hidden defect and a blank pair.
EXAMPLE_IMAGES = create_images([NW], [NW, NE], [SE])


def test_pair_outcomes():
    result = explain(CornerDetector(NW), EXAMPLE_IMAGES, relations=["rotate", "brighten"], steps=4)
    rotated = [(p.input, p.outcome, p.iou) for p in result.pairs if p.relation == "rotate"]
    assert rotated == [("0", "violated", None), ("1", "hidden", 0), ("2", "agreed", 1)]
    assert result.relations == {
        "rotate": PairCounts(violated=1, agreed=1, hidden=1, blank=1),
        "brighten": PairCounts(agreed=3, blank=1),
    }
    assert result.verdict == "hidden-defects"
    assert result.summary.startswith("1 of 5 pairs that keep their class")


@pytest.mark.parametrize("relation", RELATIONS)
def test_masks_are_inverse_transformed_before_comparison(relation):
    result = explain(
        CornerDetector(NW, NE, SW, SE), create_images([NE], [SW, SE]), relations=relation, steps=4
    )
    assert result.verdict == "no-failures"
    assert all(pair.iou > 0.9 and not pair.blank for pair in result.pairs)


def test_thin_strokes_are_compared_without_opening():
    images = torch.zeros(3, 1, 16, 16)
    images[:, :, 2:4, 1:7] = 0.7
    images[1, :, 4, 1:4] = 0.7  # Wide enough to survive in one place, until it is shrunk.
    images[2, :, 1:7, 12:14] = 0.7  # A quarter turn brings this stroke into the window instead.
    same = explain(CornerDetector(NW), images[:2], relations="shrink", steps=4)
    assert same.total == PairCounts(agreed=2)
    assert explain(CornerDetector(NW), images[2:], relations="rotate", steps=4).total == PairCounts(
        hidden=1
    )


def test_iou_equals_captum_with_scikit_image():
    model, mean, std = networks.build_resnet(), 0.45, 0.25
    pixels = F.interpolate(torch.rand(12, 3, 3, 4), (24, 32), mode="bilinear") ** 2
    result = explain(model, (pixels - mean) / std, steps=6, normalize=(mean, std), batch_size=5)

    def compute_expected(images):
        inputs = (images - mean) / std
        classes = model(inputs).argmax(1)
        values = IntegratedGradients(model).attribute(inputs, -mean / std, classes, n_steps=6)
        return classes.tolist(), [
            by_scikit_image(values.float(), tidy).numpy() for tidy in (True, False)
        ]

    classes, masks = compute_expected(pixels)
    for name in result.relations:
        other_classes, others = compute_expected(RELATIONS[name].transform(pixels))
        others = np.rot90(others, -1, (2, 3)) if name == "rotate" else others
        overlaps = np.logical_and(masks, others).sum((2, 3))
        unions = np.logical_or(masks, others).sum((2, 3))
        pairs = [pair for pair in result.pairs if pair.relation == name]
        for row, (pair, a, b) in enumerate(zip(pairs, classes, other_classes, strict=True)):
            assert (pair.prediction, pair.follow_up_prediction) == (a, b)
            tidied, untidied = overlaps[:, row] / unions[:, row].clip(1)
            overlap = untidied if not unions[0, row] or tidied < 0.2 <= untidied else tidied
            assert pair.iou == (pytest.approx(overlap, abs=0.02) if a == b else None)
    assert len({pair.iou for pair in result.pairs}) > 8


def test_original_is_explained_once_and_only_for_agreeing_pairs(monkeypatch):
    counts, integrate = [], Integrator.__call__
    monkeypatch.setattr(
        Integrator, "__call__", lambda s, x, *rest: counts.append(len(x)) or integrate(s, x, *rest)
    )
    dnnfl.collect(CornerDetector(NW), EXAMPLE_IMAGES, oracle=["hidden-rotate", "hidden-brighten"])
    assert counts == [2, 2, 1, 3]


def test_hidden_defects_are_failures_in_the_spectrum():
    plain = dnnfl.collect(CornerDetector(NW), EXAMPLE_IMAGES, oracle="rotate", layers=["relu"])
    spectrum = dnnfl.collect(
        CornerDetector(NW), EXAMPLE_IMAGES, oracle="hidden-rotate", layers=["relu"]
    )
    assert (plain.failed, spectrum.failed, spectrum.passed) == (2, 4, 2)
    failing = torch.cat([EXAMPLE_IMAGES[:2], EXAMPLE_IMAGES[:2].rot90(1, (2, 3))])
    assert torch.equal(spectrum["relu"].ef, (failing > 0).sum(0))


def test_spectra_with_different_steps_do_not_merge():
    one, other = (
        dnnfl.collect(CornerDetector(NW), EXAMPLE_IMAGES, oracle=HiddenDefects("rotate", steps))
        for steps in (4, 5)
    )
    with pytest.raises(InputError, match="different oracles"):
        one.merge(other)


def test_custom_relation_requires_undo():
    def flip_images(images):
        return images.flip(-1)

    result = explain(
        CornerDetector(NW, NE),
        create_images([NW]),
        relations=Relation("flip", flip_images, undo=flip_images),
    )
    assert [pair.iou for pair in result.pairs] == [1]
    with pytest.raises(InputError, match="needs `undo`"):
        explain(
            CornerDetector(NW, NE), create_images([NW]), relations=Relation("flip", flip_images)
        )
    with pytest.raises(InputError, match="must return masks of shape"):
        explain(
            CornerDetector(NW),
            create_images([NW]),
            relations=Relation("flip", flip_images, undo=lambda m: m[0]),
        )


def test_nan_pairs_are_excluded_and_blank_pairs_are_inconclusive():
    images = create_images([NW], [SE])
    images[0, 0, 3, 3] = torch.nan
    result = explain(CornerDetector(NW), images, relations="brighten", steps=4)
    assert result.total == PairCounts(agreed=1, excluded=1, blank=1)
    assert result.verdict == "inconclusive"
    assert "No pair has explanations to compare" in result._repr_html_()
    assert dnnfl.collect(CornerDetector(NW), images, oracle="hidden-brighten").excluded == 2


def test_page_shows_the_worst_pairs_with_their_masks():
    images = torch.cat([EXAMPLE_IMAGES, EXAMPLE_IMAGES, EXAMPLE_IMAGES])
    result = explain(
        CornerDetector(NW), images, relations="rotate", steps=4, examples=2, batch_size=2
    )
    sections = {section.title: section.blocks[0] for section in result.report().page().sections}
    gallery = sections["Same class, other reasons"]
    assert isinstance(gallery, Gallery)
    assert [caption for caption, _ in gallery.groups] == ["IoU 0.00, 1", "IoU 0.00, 4"]
    original, rotated = gallery.groups[0][1]
    assert torch.equal(rotated.pixels > 0, create_images([NW, SW])[0] > 0)
    assert torch.equal(original.overlay, rotated.overlay)
    assert original.overlay[2:6, 2:6].all()


@pytest.mark.parametrize("proportion", [Proportion(0, 7), Proportion(3, 40), Proportion(9, 9)])
def test_intervals_equal_wilson_score_intervals(proportion):
    assert proportion.interval == pytest.approx(
        stats.binomtest(*proportion).proportion_ci(method="wilson")
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"relations": "blur"}, "unknown relation 'blur'"),
        ({"relations": []}, "one or more"),
        ({"relations": "rotate,rotate"}, "different"),
        ({"min_iou": 2}, "from 0 to 1"),
        ({"steps": 0}, "steps"),
        ({"oracle": "rotate"}, "relations"),
        ({"layers": "relu"}, "does not support"),
        ({"data": EXAMPLE_IMAGES - 1, "relations": "rotate"}, "pass normalize"),
        ({"model": nn.Linear(4, 2), "data": torch.rand(3, 4)}, "need floating-point images"),
    ],
)
def test_invalid_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        explain(**{"model": CornerDetector(NW), "data": EXAMPLE_IMAGES} | arguments)


def test_command_writes_every_pair_and_agrees_with_localize(image_directory, tmp_path, capsys):
    common = [f"{networks.__file__}:build_resnet", str(image_directory), "--json"]
    assert main(["explain", *common, "--relations", "rotate", "--out", str(tmp_path)]) == 0
    record = json.loads(capsys.readouterr().out)
    assert record == json.loads((tmp_path / "result.json").read_text())
    with (tmp_path / "pairs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 61
    assert rows[0]["input"] == "cat/00.png"
    counts = record["relations"]["rotate"]
    assert sum(row["outcome"] == "hidden" for row in rows) == counts["hidden"] > 0
    assert "Same class, other reasons" in (tmp_path / "report.html").read_text()

    assert main(["localize", *common, "--oracle", "hidden-rotate", "--method", "ochiai"]) == 0
    tests = json.loads(capsys.readouterr().out)["tests"]["hidden-rotate"]
    assert tests["failed"] == counts["hidden"] + counts["violated"]


def test_command_prints_a_table_or_one_error_line(image_directory, capsys):
    command = [
        "explain",
        f"{networks.__file__}:build_resnet",
        str(image_directory / "cat"),
        "--steps",
    ]
    assert main([*command, "2"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert {"rotate", "shrink", "brighten"} <= {line.split()[0] for line in lines if line.strip()}
    assert main([*command, "0"]) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1
