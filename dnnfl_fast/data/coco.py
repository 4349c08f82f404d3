"""Object detection annotations in COCO's JSON format."""

import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dnnfl_fast.data import geometry
from dnnfl_fast.data.annotations import Annotations, FileLabels, describe_unpaired, summarize_names
from dnnfl_fast.data.classes import ClassMap
from dnnfl_fast.data.labels import FileIndex
from dnnfl_fast.data.recipe import Recipe
from dnnfl_fast.data.targets import LabelSpace
from dnnfl_fast.errors import InputError
from dnnfl_fast.trees import TensorTree, flatten_structure


class _Objects(NamedTuple):
    size: tuple[int, int] | None
    """The (width, height) that `boxes` refer to, if the file states it."""
    boxes: list[list[float]]
    """(x0, y0, x1, y1) in pixels."""
    labels: list[int]


def read_coco(path: Path, files: Sequence[str]) -> "CocoAnnotations | None":
    """Read the annotations of `files`; return None unless `path` is a JSON object with `images`."""
    if path.suffix.lower() != ".json":
        return None
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        return None
    try:
        return CocoAnnotations(path, content, files)
    except InputError:
        raise
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        reason = f"the key {error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{path} is not a COCO detection file: {reason}") from error


class CocoAnnotations(Annotations):
    """Images with a crowd annotation are left out: a detection in a crowd is not an error."""

    is_spatial = True

    def __init__(self, path: Path, content: Mapping[str, Any], files: Sequence[str]) -> None:
        self._path = path
        self._categories = {int(c["id"]): str(c["name"]) for c in content["categories"]}
        annotations = defaultdict(list)
        for annotation in content["annotations"]:
            annotations[str(annotation["image_id"])].append(annotation)
        file_index, orphans, crowded_files = FileIndex(files), [], []
        objects: dict[str, _Objects] = {}
        for image in content["images"]:
            matches = file_index.find_files(name := image["file_name"])
            if not matches:
                orphans.append(name)
                continue
            if len(matches) > 1:
                raise InputError(f"{path}: {name!r} could be {matches[0]} or {matches[1]}")
            if (file := matches[0]) in objects:
                raise InputError(f"{path} has two entries in 'images' that match {file}")
            items = annotations[str(image["id"])]
            width, height = (int(image.get(key) or 0) for key in ("width", "height"))
            objects[file] = _Objects(
                (width, height) if width > 0 and height > 0 else None,
                [self._parse_box(item) for item in items],
                [int(item["category_id"]) for item in items],
            )
            if any(int(item.get("iscrowd") or 0) for item in items):
                crowded_files.append(file)
        self._notes = describe_unpaired(files, objects, orphans, "annotations")
        if crowded_files:
            self._notes["files with crowds"] = f"{summarize_names(crowded_files)}, left out"
        self._objects = {file: objects[file] for file in objects.keys() - set(crowded_files)}
        if not self._objects:
            raise InputError(f"{path} annotates no file in the directory, except with a crowd")

    def get_example_labels(self, space: LabelSpace) -> TensorTree:
        return flatten_structure([{"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}])

    def map_labels(self, space: LabelSpace) -> FileLabels:
        if space.task_name == "classification":
            raise InputError(f"{self._path} holds boxes, but the task is 'classification'")
        ids = sorted({label for objects in self._objects.values() for label in objects.labels})
        if unknown_ids := set(ids) - self._categories.keys():
            raise InputError(f"{self._path}: category_id {min(unknown_ids)} is not in 'categories'")
        names = {category_id: self._categories[category_id] for category_id in ids}
        if known_names := space.get_known_names():
            # The outputs of torchvision's detectors do not reveal the class count.
            is_mapping = isinstance(known_names, Mapping)
            count = max(known_names.values()) + 1 if is_mapping else len(known_names)  # type: ignore[attr-defined]
            class_map = replace(space, class_count=count).map_names([*names.values()])
            indices = {key: class_map.indices[name] for key, name in names.items()}
        else:
            class_map = ClassMap({name: key for key, name in names.items()}, "category id", names)
            indices = {category_id: category_id for category_id in ids}
        values = {
            file: objects._replace(labels=[indices[label] for label in objects.labels])
            for file, objects in self._objects.items()
        }
        return FileLabels(values, class_map, self._notes)

    def load_label(
        self, value: _Objects, path: Path, recipe: Recipe, size: tuple[int, int]
    ) -> dict[str, Tensor]:
        image_size = geometry.read_image_size(path)
        label_size = value.size or image_size
        geometry.require_same_aspect_ratio(label_size, image_size)
        fractions = torch.tensor(value.boxes).view(-1, 4) / torch.tensor(label_size * 2)
        boxes, is_visible = geometry.transform_boxes(fractions, recipe, image_size)
        labels = torch.tensor(value.labels, dtype=torch.int64)
        return {"boxes": boxes[is_visible], "labels": labels[is_visible]}

    def _parse_box(self, annotation: Mapping[str, Any]) -> list[float]:
        box = [*map(float, annotation["bbox"])]
        if len(box) != 4 or not all(map(math.isfinite, box)) or min(box[2:]) < 0:
            raise InputError(f"{self._path}: expected bbox [x, y, width, height], got {box}")
        return [box[0], box[1], box[0] + box[2], box[1] + box[3]]
