"""Directories of images, with or without a subdirectory per class."""

import contextlib
import functools
import itertools
import os
import statistics
import sys
from collections.abc import Container, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from PIL import Image
from torch import Tensor

from dnnfl_fast.data import geometry, jpeg
from dnnfl_fast.data.annotations import Annotations, ClassDirectories, TableAnnotations
from dnnfl_fast.data.batches import Batch, Check, Shard, Skipped, Source, collate
from dnnfl_fast.data.classes import Classes, get_display_names
from dnnfl_fast.data.coco import read_coco
from dnnfl_fast.data.decoding import DECODING_ERRORS
from dnnfl_fast.data.feed import read_in_workers
from dnnfl_fast.data.labels import Columns, join_labels, join_metadata_labels
from dnnfl_fast.data.masks import MaskDirectory
from dnnfl_fast.data.recipe import Recipe
from dnnfl_fast.data.targets import LabelSpace
from dnnfl_fast.errors import InputError
from dnnfl_fast.files import PathLike
from dnnfl_fast.fingerprint import fingerprint
from dnnfl_fast.trees import Tensors

# Pillow needs plug-ins for the last three. Without them such files are named as skipped.
_SUFFIXES = tuple(
    ".jpg .jpeg .jfif .png .bmp .gif .tif .tiff .webp .avif .ppm .pgm .tga .jp2 "
    ".heic .heif .jxl".split()
)
_SIZE_SAMPLE_COUNT = 15
# An image is skipped if, preprocessed, it exceeds both this pixel count and this multiple of the
# median image's.
_MIN_PIXEL_LIMIT = 512 * 512
_MAX_SIZE_RATIO = 64


@dataclass(frozen=True)
class ImageFolder:
    """A directory of images, with the options that its path does not determine."""

    path: PathLike
    recipe: Recipe | Mapping[str, Any] | None = None
    """Defaults to the model's own; a dictionary changes some of that one's fields."""
    classes: Classes | None = None
    labels: PathLike | None = None
    """A table with a row for each file, a directory of masks, or a COCO JSON file."""
    label_column: Columns | None = None
    """The table's label column, if several could hold the labels; or several, for a vector."""


def walk_images(root: Path) -> Iterator[str]:
    """Yield relative paths in a fixed order, without hidden files and archive metadata."""
    if not root.is_dir():
        raise InputError(
            f"{root} is not a directory" if root.exists() else f"no such directory: {root}"
        )

    def walk_directory(directory: str, prefix: str, parents: frozenset[str]) -> Iterator[str]:
        if (real_path := os.path.realpath(directory)) in parents:
            return
        parents |= {real_path}
        for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
            if entry.name.startswith((".", "__MACOSX")):
                continue
            if entry.is_dir():
                yield from walk_directory(entry.path, f"{prefix}{entry.name}/", parents)
            elif entry.name.lower().endswith(_SUFFIXES):
                yield prefix + entry.name

    files = walk_directory(str(root), "", frozenset())
    if (first := next(files, None)) is None:
        raise InputError(f"no images in {root}")
    return itertools.chain([first], files)


def read_median_shape(root: Path) -> tuple[int, int, int]:
    """Return the median height, width and channel count of the first images."""
    shapes = []
    for file in walk_images(root):
        try:
            with Image.open(root / file) as image:
                shapes.append((image.height, image.width, 1 if image.mode[0] in "1LI" else 3))
        except DECODING_ERRORS as error:
            reason = error
        if len(shapes) == _SIZE_SAMPLE_COUNT:
            break
    if not shapes:
        raise InputError(f"no readable image in {root}: {reason}")
    height, width, channels = map(statistics.median_high, zip(*shapes, strict=True))
    return height, width, channels


def _count_pixels(image: Tensor) -> int:
    return image.shape[0] * image.shape[1]


def _list_positions(batch: Batch) -> list[int]:
    return [] if batch.positions is None else batch.positions.tolist()


def _open_annotations(
    spec: ImageFolder, files: list[str], reduce_labels: bool
) -> tuple[Annotations | None, list[str]]:
    """Return the labels, if any, and the `files` that are images and not masks."""
    root = Path(spec.path)
    annotations: Annotations | None
    if spec.labels is None:
        if table := join_metadata_labels(root, files, spec.label_column):
            return TableAnnotations(table, files, is_metadata=True), files
        annotations = ClassDirectories(root, files) if any("/" in f for f in files) else None
    elif (path := Path(spec.labels)).is_dir():
        if path.resolve().is_relative_to(root.resolve()):
            subdirectory = path.resolve().relative_to(root.resolve())
            files = [file for file in files if not Path(file).is_relative_to(subdirectory)]
            if not files:
                raise InputError(f"every image is in the mask directory {path}: separate them")
        annotations = MaskDirectory(path, list(walk_images(path)), files, reduce_labels)
    elif not (annotations := read_coco(path, files)):
        table = join_labels(path, files, spec.label_column, root.resolve().name)
        return TableAnnotations(table, files), files
    if spec.label_column is not None:
        raise InputError("--label-column needs --labels, the table that has the column")
    return annotations, files


class DirectorySource(Source):
    """A source of batches. Indexing by a sequence of file indices decodes those files."""

    recipe: Recipe

    def __init__(self, spec: ImageFolder, recipe: Recipe, workers: int = 0) -> None:
        self._classes = spec.classes
        self._root = Path(spec.path)
        self._annotations, self._files = _open_annotations(
            spec, list(walk_images(self._root)), recipe.reduce_labels
        )
        self._size_sample = self._files[:: -(-len(self._files) // _SIZE_SAMPLE_COUNT)]
        self._example_pixel_count = 0
        self._labels: list[Any] = []
        self._workers = workers
        self._decoding_device: torch.device | None = None
        self.size: int | None = len(self._files)
        self.labelled = self._annotations is not None
        self.has_spatial_labels = self._annotations is not None and self._annotations.is_spatial
        self.recipe = recipe
        self.class_names = get_display_names(spec.classes)

    def map_labels(self, class_count: int, task_name: str = "classification") -> dict[str, str]:
        """Also drops the files that have no label."""
        annotations = self._annotations or ClassDirectories(self._root, self._files)
        labels = annotations.map_labels(self._get_label_space(class_count, task_name))
        if annotations.is_spatial:
            geometry.require_known_geometry(self.recipe)
        self._files = [file for file in self._files if file in labels.values]
        self._labels = [labels.values[file] for file in self._files]
        self.size, self.class_names = len(self._files), labels.class_map.names
        return {"labels": str(labels.class_map), **labels.notes}

    def get_example_labels(self) -> Tensors | None:
        if self._annotations is None:
            return None
        return self._annotations.get_example_labels(self._get_label_space(0))

    def get_candidate_class_lists(self, class_count: int) -> list[list[str]]:
        if self._classes is not None or self._annotations is None:
            return []
        return self._annotations.list_class_orders(self._get_label_space(class_count))

    def set_class_names(self, class_count: int) -> None:
        self.class_names = get_display_names(self._classes, self.model_class_names)
        if self._annotations:
            with contextlib.suppress(InputError):
                space = self._get_label_space(class_count)
                self.class_names = self._annotations.map_labels(space).class_map.names

    def select_decoder(self, device: torch.device) -> str | None:
        self._decoding_device = device if jpeg.is_supported(self.recipe, device) else None
        return jpeg.NAME if self._decoding_device else None

    def __getitem__(self, rows: Sequence[int]) -> list[Batch]:
        return self._decode_rows(rows)

    def _decode_rows(self, rows: Sequence[int], blank_rows: Container[int] = ()) -> list[Batch]:
        """The images of `blank_rows` are not decoded, and their pixels are undefined."""
        read_item = functools.partial(self._read_item, blank_rows=blank_rows)
        # Pillow releases the GIL. In a worker process, torch's thread count is 1.
        with ThreadPoolExecutor(torch.get_num_threads(), "dnnfl-decode") as decoders:
            items = dict(zip(rows, decoders.map(read_item, rows), strict=True))
        skipped = tuple(item for item in items.values() if isinstance(item, Skipped))
        decoded = {row: item for row, item in items.items() if not isinstance(item, Skipped)}
        batches = [
            replace(part, encoded=self.recipe.normalization)
            for batch in collate(list(decoded.values()), list(decoded))
            for part in self._split_batch(batch, len(rows))
        ]
        *earlier, last = batches or [Batch(torch.empty(0, 0)).with_positions([])]
        return [
            *(replace(batch, settled=False) for batch in earlier),
            replace(last, skipped=skipped),
        ]

    def get_examples(self) -> Tensors:
        for start in range(0, len(self._files), 2):
            for batch in self[range(len(self._files))[start : start + 2]]:
                if len(batch):
                    self._example_pixel_count = _count_pixels(batch.inputs[0])
                    return batch.decode_pixels().inputs
        raise InputError(f"no readable image in {self._root}: {batch.skipped[-1].reason}")

    def read_batches(self, shard: Shard, batch_size: int, check: Check) -> Iterator[Batch]:
        # `map_labels` has validated class indices; masks and boxes are checked as they are read.
        examples = self.get_examples() if self._labels and self.has_spatial_labels else None
        batches = self.read_rows(shard.get_indices(len(self._files)), batch_size)

        def check_labels(batch: Batch) -> Batch:
            if examples is not None and len(batch):
                check(replace(batch, inputs=examples))
            return batch

        return map(check_labels, batches)

    def read_rows(self, rows: Sequence[int], batch_size: int) -> Iterator[Batch]:
        if self._decoding_device is None:
            return read_in_workers(self.__getitem__, rows, batch_size, self._workers)
        decoder = jpeg.JpegDecoder(self.recipe, self._decoding_device, self._reread_batch)
        return decoder.decode_batches(
            read_in_workers(self._read_compressed, rows, batch_size, self._workers)
        )

    def _read_compressed(self, rows: Sequence[int]) -> list[jpeg.CompressedBatch]:
        files = {r: jpeg.read_compressed(self._root / self._files[r], self.recipe) for r in rows}
        return [
            jpeg.CompressedBatch.pack(batch, [files[row] for row in _list_positions(batch)])
            for batch in self._decode_rows(rows, {row for row in rows if files[row]})
        ]

    def _reread_batch(self, batch: Batch) -> list[Batch]:
        *earlier, last = self[_list_positions(batch)]
        skipped = batch.skipped + last.skipped
        return [*earlier, replace(last, skipped=skipped, settled=batch.settled)]

    def read_inputs(self, indices: Sequence[int]) -> Iterator[Batch]:
        return (batch for rows in itertools.batched(indices, 32) for batch in self[rows])

    def get_groups(self) -> Mapping[str, Sequence[str]]:
        if not isinstance(self._annotations, TableAnnotations):
            return {}
        groups = self._annotations.table.groups
        return {name: [cells.get(f, "") for f in self._files] for name, cells in groups.items()}

    def get_input_name(self, position: int) -> str:
        return self._files[position]

    def compute_fingerprint(self) -> str:
        def get_file_size(path: PathLike) -> int | None:
            with contextlib.suppress(OSError):
                return os.stat(path).st_size  # noqa: PTH116
            return None

        paths: list[PathLike] = [f"{self._root}/{file}" for file in self._files]
        paths += self._list_label_files(self._labels)
        return fingerprint(self._files, [*map(get_file_size, paths)], self._labels)

    def compute_content_digest(self, rows: range) -> str:
        """Digest the bytes and the label of each file in `rows`."""

        def hash_file(path: Path) -> str | None:
            with contextlib.suppress(OSError):
                return xxhash.xxh3_128_hexdigest(path.read_bytes())
            return None

        def describe_row(row: int) -> object:
            labels = self._labels[row : row + 1]
            paths = [self._root / self._files[row], *self._list_label_files(labels)]
            return [*map(hash_file, paths)], labels, ";"

        return fingerprint([*map(describe_row, rows)])

    def _list_label_files(self, labels: list[Any]) -> list[Path]:
        if self._annotations is None:
            return []
        return [path for label in labels for path in self._annotations.list_label_files(label)]

    def _get_label_space(self, class_count: int, task_name: str = "classification") -> LabelSpace:
        return LabelSpace(class_count, task_name, self._classes, self.model_class_names)

    def _read_item(
        self, row: int, blank_rows: Container[int]
    ) -> tuple[Tensor] | tuple[Tensor, Any] | Skipped:
        path = self._root / self._files[row]
        try:
            pixels = self._blank_image if row in blank_rows else self.recipe.read(path)
        except DECODING_ERRORS as error:
            return Skipped(str(path), str(error))
        pixel_count = _count_pixels(pixels)
        if pixel_count > _MIN_PIXEL_LIMIT and pixel_count > self._pixel_limit:
            return Skipped(
                str(path),
                f"{pixels.shape[1]}×{pixels.shape[0]} pixels exceed the limit of "
                f"{self._pixel_limit:,} among images of this size; give --resize to include it",
            )
        if not self._labels or self._annotations is None:
            return (pixels,)
        size = pixels.shape[1], pixels.shape[0]
        try:
            return pixels, self._annotations.load_label(self._labels[row], path, self.recipe, size)
        except DECODING_ERRORS as error:
            return Skipped(str(path), str(error))

    @functools.cached_property
    def _blank_image(self) -> Tensor:
        return torch.empty(jpeg.get_output_shape(self.recipe), dtype=torch.uint8)

    @functools.cached_property
    def _pixel_limit(self) -> int:
        """The most pixels that a preprocessed image may have. Activations grow in proportion."""
        pixel_counts = []
        for file in self._size_sample:
            with contextlib.suppress(*DECODING_ERRORS):
                pixel_counts.append(_count_pixels(self.recipe.read(self._root / file)))
        if not pixel_counts:
            return sys.maxsize
        return max(_MIN_PIXEL_LIMIT, _MAX_SIZE_RATIO * statistics.median_low(pixel_counts))

    def _split_batch(self, batch: Batch, batch_size: int) -> list[Batch]:
        """Split a batch of larger images than `get_examples`, which determined the batch size."""
        pixel_budget = 2 * batch_size * self._example_pixel_count or sys.maxsize
        row_count = max(1, min(len(batch), pixel_budget // _count_pixels(batch.inputs[0])))
        return [
            batch.slice_rows(start, start + row_count) for start in range(0, len(batch), row_count)
        ]
