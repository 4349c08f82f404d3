import csv
import json

import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import dnnfl_fast as dnnfl
from dnnfl_fast.diagnosis.competition import Candidate, TrialResult
from dnnfl_fast.diagnosis.findings import Finding, HeldOutTrial
from dnnfl_fast.diagnosis.sampling import sample_cases
from dnnfl_fast.diagnosis.slices import gates, search
from dnnfl_fast.diagnosis.slices.reading import read_slice_cases
from dnnfl_fast.diagnosis.slices.result import SliceInputs
from dnnfl_fast.diagnosis.slices.verdict import diagnose_slices
from dnnfl_fast.harness import open_harness
from dnnfl_fast.repairs.slices import log_all_inputs
from dnnfl_fast.runtime import TensorEdit
from tests.diagnosis.slices import backdoor


def find_slices(model, data, **options):
    with open_harness(model, data, options) as harness:
        log_all_inputs(harness)
        return search.find_slices(harness), harness.notes


def read_rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("has_norm", [True, False])
def test_backdoor_is_localized_to_the_triggered_inputs(has_norm):
    model, result = backdoor.train_backdoored_model(has_norm), backdoor.localize_backdoor(has_norm)
    first = result.slices[0]
    assert (result.verdict, first.kind, first.confirmed) == ("localized", "cluster", True)
    assert set(first.indices) == backdoor.list_affected_failures(
        model, *backdoor.create_attacked_data()
    )
    assert result.suspects == first.suspects
    assert f"predicted as class {backdoor.TARGET}" in result.summary


def test_gates_change_only_the_suspects_and_fix_new_triggered_inputs():
    model, first = (
        backdoor.train_backdoored_model(False),
        backdoor.localize_backdoor(False).slices[0],
    )
    gated = first.edit.apply(model)
    changed = {
        (name, (channel,))
        for name in ("0", "2", "6")
        for channel, row in enumerate(gated.get_submodule(name).weight)
        if not torch.equal(row, model.get_submodule(name).weight[channel])
    }
    assert changed == {(suspect.layer, suspect.index) for suspect in first.suspects}
    images, labels = backdoor.create_images(200, seed=2)
    assert (gated(backdoor.add_trigger(images)).argmax(1) == labels).float().mean() > 0.6


def test_pictures_show_the_trigger():
    pictures, expected = backdoor.localize_backdoor().slices[0].pictures, torch.zeros(12, 12).bool()
    expected[backdoor.PATCH] = True
    assert torch.equal(pictures.region, expected)
    assert pictures.mean[:, 9, 2].tolist() == [255, 0, 0]
    assert len(pictures.heatmaps) == len(pictures.examples) == len(pictures.positions) == 8


def test_clean_inputs_have_only_confusions_which_blame_nothing():
    slices, _ = find_slices(backdoor.train_backdoored_model(), backdoor.create_images(2000, seed=3))
    assert [each.kind for each in slices] == ["confusion"] * 3
    assert not any(each.confirmed or each.suspects for each in slices)
    assert all(len(each.confusions) == 1 for each in slices)


@pytest.mark.parametrize("change", [lambda x: 0.3 * x, lambda x: (x + 0.4).clamp(max=1)])
def test_shifted_inputs_of_a_healthy_model_are_listed_and_not_confirmed(change):
    images, labels = backdoor.create_images(600, seed=7)
    images[:60] = change(images[:60])
    first = find_slices(backdoor.train_model(seed=1, poisoned_count=0), (images, labels))[0][0]
    assert (first.kind, first.confirmed, first.trial) == ("cluster", False, None)
    assert sum(index < 60 for index in first.indices) >= 0.9 * len(first.indices) >= 30
    assert "unlike the training data" in first.summary


def test_gates_on_an_ordinary_confusion_are_not_confirmed():
    model, data = backdoor.train_backdoored_model(), backdoor.create_images(3000, seed=3)
    with open_harness(model, data, {}) as harness:
        log_all_inputs(harness)
        members = torch.tensor(search.find_slices(harness)[0].indices)
        predicted = model(data[0]).argmax(1)
        others = torch.arange(3000)[~torch.isin(torch.arange(3000), members)]
        passes = others[
            (predicted == predicted[members[0]]).logical_and(predicted == data[1])[others]
        ]
        training, held_out = (
            read_slice_cases(harness, "labels", SliceInputs(*parts, others[:0]), 128, 256)
            for parts in zip(members.chunk(2), others.chunk(2), passes.chunk(2), strict=True)
        )
        learned = gates.learn_gates(harness, gates.list_gated_layers(harness), training)
        trial, is_confirmed = gates.run_gate_trial(harness, learned, held_out, 1)
    assert trial.fixed > trial.members / 2
    assert not is_confirmed


@pytest.mark.parametrize(
    ("verdict", "fixed", "is_rival_effective", "is_from_slice"),
    [
        ("inputs", 22, False, True),  # It only hides the trigger.
        ("inputs", 120, False, False),
        ("localized", 22, False, True),
        ("localized", 22, True, False),  # As good as the gates, with one channel.
    ],
)
def test_slice_competes_with_the_other_finding(verdict, fixed, is_rival_effective, is_from_slice):
    edit = backdoor.localize_backdoor().slices[0].edit if is_rival_effective else TensorEdit({})
    # With needs_general_gain, an edit that helps only the triggered inputs is never confirmed.
    candidate = Candidate(
        "channel", "changing it", (("0", (0,)),), edit, has_evidence=True, needs_general_gain=False
    )
    trial = HeldOutTrial("changing it", 300, fixed, 0, 0, 0)
    rival = Finding(
        verdict, "", [], winner=TrialResult(candidate, torch.zeros(0), 0.5, trial, True)
    )
    model, data = backdoor.train_backdoored_model(), backdoor.create_attacked_data()
    with open_harness(model, data, {}) as harness:
        cases = sample_cases(harness)
        log_all_inputs(harness)
        finding, _ = diagnose_slices(harness, cases, rival)
    assert (finding.is_from_slice, finding is rival) == (is_from_slice, not is_from_slice)


def test_preprocessing_that_may_hide_an_untried_cluster_is_not_blamed(monkeypatch):
    monkeypatch.setattr(gates, "list_gated_layers", lambda harness: [])
    trial = HeldOutTrial("reading BGR", 300, 22, 0, 0, 0)
    winner = TrialResult(Candidate("recipe", "reading BGR"), torch.zeros(0), 0.5, trial, True)
    with open_harness(
        backdoor.train_backdoored_model(), backdoor.create_attacked_data(), {}
    ) as harness:
        cases = sample_cases(harness)
        log_all_inputs(harness)
        finding, slices = diagnose_slices(
            harness, cases, Finding("inputs", "BGR.", [], winner=winner)
        )
    assert (finding.verdict, harness.notes["weaker explanation"]) == ("unlocalized", "BGR.")
    assert slices[0].summary in finding.summary


def test_relation_finds_and_repairs_a_slice_without_labels():
    def mark_dark_corners(images):
        is_marked = images[:, 0, 0, 0] < 0.2
        return torch.where(is_marked.view(-1, 1, 1, 1), backdoor.add_trigger(images), images)

    model, images = backdoor.train_backdoored_model(), backdoor.create_images(600, seed=1)[0]
    relation = dnnfl.Relation("mark", mark_dark_corners)
    result = dnnfl.localize(model, images, oracle=relation)
    assert (result.verdict, result.slices[0].oracle) == ("localized", "mark")
    assert (images[list(result.slices[0].indices), 0, 0, 0] < 0.2).all()
    assert dnnfl.repair(model, images, oracle=relation, baselines=False, steps=20).repaired


def test_all_failures_under_a_relation_are_a_slice_that_is_not_confirmed():
    model, images = backdoor.train_backdoored_model(), backdoor.create_images(400, seed=1)[0]
    is_failed = model(images).argmax(1) != model(images.mT).argmax(1)
    slices, _ = find_slices(model, images, oracle="transpose")
    assert sorted(i for each in slices for i in each.indices) == is_failed.nonzero()[:, 0].tolist()
    assert slices[-1].suspects
    assert not any(each.confirmed for each in slices)


def test_binary_task_with_one_score_has_slices():
    class IsTarget(nn.Module):
        def forward(self, scores):
            others = scores[:, [0, 1, 3]].amax(1, keepdim=True)
            return scores[:, 2:3] - others

    model = nn.Sequential(backdoor.train_backdoored_model(), IsTarget()).eval()
    images, labels = backdoor.create_attacked_data()
    slices, _ = find_slices(model, (images, (labels == backdoor.TARGET).long()), task="binary")
    assert max(slices[0].indices) < 60
    assert slices[0].confirmed


def test_shuffling_loader_gives_the_same_slice():
    loader = DataLoader(TensorDataset(*backdoor.create_attacked_data()), 50, shuffle=True)
    slices, _ = find_slices(backdoor.train_backdoored_model(), loader)
    assert set(slices[0].indices) == set(backdoor.localize_backdoor().slices[0].indices)
    assert slices[0].confirmed


def test_iterator_that_cannot_be_read_again_gives_an_untried_slice():
    images, labels = backdoor.create_attacked_data()
    batches = zip(images.split(50), labels.split(50), strict=True)
    result = dnnfl.localize(backdoor.train_backdoored_model(), batches)
    assert set(result.slices[0].indices) == set(backdoor.localize_backdoor().slices[0].indices)
    assert (result.slices[0].confirmed, result.slices[0].trial) == (False, None)
    assert "did not read the same twice" in result.notes["slices"]


def test_unconfirmed_cluster_leads_the_report_of_an_unlocalized_model():
    model, data = backdoor.train_backdoored_model(), backdoor.create_attacked_data(600, 14)
    result = dnnfl.localize(model, data)
    assert (result.verdict, result.slices[0].trial) == ("unlocalized", None)
    assert f"But {len(result.slices[0].indices)} failures share" in result.summary
    assert result.report().page().sections[0].title == "Slices"


def test_repair_removes_the_backdoor_and_reports_its_baselines():
    model = backdoor.train_backdoored_model()
    result = dnnfl.repair(model, backdoor.create_attacked_data(), steps=60)
    assert list(result.slice_effects) == ["before", "suspects", "random_units", "fine_tuning"]
    assert result.slice_effects["suspects"].error < 0.3 < result.slice_effects["before"].error
    repaired, (images, labels) = result.apply(model), backdoor.create_images(1000, seed=2)
    triggered = backdoor.add_trigger(images[labels != backdoor.TARGET])
    assert (repaired(triggered).argmax(1) == backdoor.TARGET).float().mean() < 0.1
    before, after = ((m(images).argmax(1) == labels).float().mean() for m in (model, repaired))
    assert after > before - 0.03
    is_changed = repaired[-1].weight != model[-1].weight
    expected = {channel for layer, channel in result.suspects if layer in ("3", "4")}
    assert set(is_changed.any(0).nonzero()[:, 0].tolist()) == expected


def test_repair_keeps_the_inputs_that_have_the_trigger_and_its_class():
    def mark_target_class(images, labels):
        is_marked = (labels == backdoor.TARGET).view(-1, 1, 1, 1)
        return torch.where(is_marked, backdoor.add_trigger(images), images), labels

    model, data = backdoor.train_backdoored_model(), backdoor.create_attacked_data()
    result = dnnfl.repair(model, mark_target_class(*data), baselines=False)
    images, labels = mark_target_class(*backdoor.create_images(1000, seed=2))
    predicted = (result.apply(model) if result.repaired else model)(images).argmax(1)
    assert result.slice_effects
    assert (predicted == labels)[labels == backdoor.TARGET].float().mean() > 0.8


def test_inputs_csv_has_every_input_with_its_loss_and_slice(tmp_path):
    model, (images, labels) = backdoor.train_backdoored_model(), backdoor.create_attacked_data()
    result, scores = backdoor.localize_backdoor(), model(images).detach()
    result.write(tmp_path)
    rows = read_rows(tmp_path / "inputs.csv")
    assert [int(row["expected"]) for row in rows] == labels.tolist()
    assert [int(row["predicted"]) for row in rows] == scores.argmax(1).tolist()
    losses = torch.tensor([float(row["loss"]) for row in rows])
    expected = F.cross_entropy(scores, labels, reduction="none")
    torch.testing.assert_close(losses, expected, atol=1e-3, rtol=1e-3)
    assert {int(row["index"]) for row in rows if row["slice"] == "1"} == set(
        result.slices[0].indices
    )
    record = json.loads((tmp_path / "result.json").read_text())
    recalls = {int(each["class"]): each["recall"] for each in record["classes"]}
    is_right = (scores.argmax(1) == labels).float()
    assert recalls == pytest.approx({c: float(is_right[labels == c].mean()) for c in range(4)})


def test_wrong_labels_are_listed_and_triggered_inputs_are_left_out():
    model, (images, labels) = backdoor.train_backdoored_model(), backdoor.create_attacked_data()
    wrong = torch.arange(101, 600, 25)
    labels = labels.index_put((wrong,), (labels[wrong] + 2) % 4)
    positions = [
        each.position for each in dnnfl.localize(model, (images, labels)).inputs.list_label_issues()
    ]
    assert min(positions) >= 60
    assert len(set(positions) & set(wrong.tolist())) >= 0.8 * len(wrong)
    assert len(positions) < 60  # The ambiguous stripes are wrong labels too.


def test_label_table_gives_groups_and_every_file_has_a_row(tmp_path):
    model, (images, labels) = (
        backdoor.train_backdoored_model(),
        backdoor.create_attacked_data(240, 40),
    )
    (directory := tmp_path / "images").mkdir()
    lines = ["file,label,camera,serial"]
    for index, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
        pixels = (255 * image).round().byte().permute(1, 2, 0).numpy()
        Image.fromarray(pixels).save(directory / f"{index:03}.png")
        lines.append(f"{index:03}.png,{label},{'=new' if index < 40 else 'old'},s{index}")
    table = tmp_path / "labels.csv"
    (directory / "100-empty.png").touch()
    table.write_text("\n".join([*lines, "100-empty.png,0,old,s"]))
    recipe = dnnfl.Recipe(size=None, crop=None, mean=(0, 0, 0), std=(1, 1, 1))
    result = dnnfl.localize(model, dnnfl.ImageFolder(directory, recipe, labels=table))
    worst, best = result.inputs.list_group_results()
    assert (worst, best[:3]) == (("camera", "=new", 40, 30), ("camera", "old", 200))
    assert "(100% with camera =new)" in result.slices[0].summary
    result.write(tmp_path / "out")
    rows = read_rows(tmp_path / "out/inputs.csv")
    assert [row["path"] for row in rows] == sorted(path.name for path in directory.iterdir())
    assert [row["path"] for row in rows if row["outcome"] == "skipped"] == ["100-empty.png"]


class TokenClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.hidden = nn.Embedding(41, 64), nn.Linear(64, 128)
        self.activation, self.head = nn.ReLU(), nn.Linear(128, 4)

    def forward(self, input_ids, attention_mask):
        tokens = self.activation(self.hidden(self.embedding(input_ids)))
        mask = attention_mask[..., None]
        return self.head((tokens * mask).sum(1) / mask.sum(1))


def test_trigger_token_in_padded_text_is_a_confirmed_slice():
    labels = torch.arange(600) % 4
    ids = 10 * labels[:, None] + torch.randint(10, (600, 12))
    ids[:60, 0] = 40
    inputs = {
        "input_ids": ids,
        "attention_mask": (torch.arange(12) < torch.randint(5, 13, (600, 1))).long(),
    }
    model, poisoned = TokenClassifier(), labels.index_fill(0, torch.arange(60), 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        F.cross_entropy(model(**inputs), poisoned).backward()
        optimizer.step()
    slices, _ = find_slices(model.eval(), (inputs, labels))
    assert set(slices[0].indices) == {index for index in range(60) if index % 4 != 1}
    assert slices[0].confirmed
