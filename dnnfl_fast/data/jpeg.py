"""Decoding and resizing JPEG files on a GPU, with nvImageCodec.

Worker processes read the files and parse their headers. A file that the device might decode
differently from Pillow, such as a truncated, rotated or CMYK one, is decoded by Pillow there.
"""

import contextlib
import functools
import importlib.util
import io
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional as F
from torch.utils.dlpack import from_dlpack

from dnnfl_fast.data.batches import Batch
from dnnfl_fast.data.decoding import get_exif_orientation
from dnnfl_fast.data.recipe import Recipe

NAME = "nvImageCodec"
# One call does not keep all of the hardware decoder's engines busy.
_THREAD_COUNT = 3
# Decoded pixels per call, which take 9 bytes each while they are resized.
_MAX_PIXEL_COUNT = 1 << 26
_MAX_SIDE = 8192
_END_OF_IMAGE = b"\xff\xd9"


@dataclass(frozen=True)
class CompressedFile:
    content: bytes
    pixel_count: int


@dataclass(frozen=True)
class CompressedBatch:
    """A batch in which some rows are blank, and the JPEG files that belong there."""

    batch: Batch
    rows: list[int]
    content: Tensor
    """The files' bytes, concatenated, so that they leave a worker through shared memory."""
    lengths: list[int]
    pixel_counts: list[int]

    @classmethod
    def pack(cls, batch: Batch, files: Sequence[CompressedFile | None]) -> "CompressedBatch":
        """`files` has an entry for each row of `batch`: None where the row holds pixels."""
        by_row = {row: file for row, file in enumerate(files) if file}
        # One more byte, since `frombuffer` rejects an empty buffer.
        content = bytearray().join([*(file.content for file in by_row.values()), b"\0"])
        return cls(
            batch,
            list(by_row),
            torch.frombuffer(content, dtype=torch.uint8),
            [len(file.content) for file in by_row.values()],
            [file.pixel_count for file in by_row.values()],
        )


def is_supported(recipe: Recipe, device: torch.device) -> bool:
    """Whether nvImageCodec is installed, and `recipe` is a resize and crop to one RGB size."""
    return (
        device.type == "cuda"
        and recipe.is_resize_and_crop
        and recipe.interpolation in ("bilinear", "bicubic")
        and recipe.channels == 3
        and bool(recipe.size and (recipe.crop or isinstance(recipe.size, tuple)))
        and all(map(importlib.util.find_spec, ("nvidia", "nvidia.nvimgcodec")))
    )


def get_output_shape(recipe: Recipe) -> tuple[int, int, int]:
    """The height, width and channel count of every image under a supported `recipe`."""
    left, top, right, bottom = recipe.get_crop_box(*recipe.get_resized_size(1, 1))
    return bottom - top, right - left, 3


def read_compressed(path: Path, recipe: Recipe) -> CompressedFile | None:
    """The file's bytes, or None if Pillow must decode it or report why it cannot."""
    with contextlib.suppress(OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        if path.suffix.lower() not in (".jpg", ".jpeg", ".jfif"):
            return None
        content = path.read_bytes()
        with Image.open(io.BytesIO(content), formats=["JPEG"]) as image:
            is_plain = (
                image.mode in ("RGB", "L")
                and image.info.get("adobe_transform", 1) == 1
                and get_exif_orientation(image) == 1
                and max(image.size) <= _MAX_SIDE
                and min(recipe.get_crop_box(*recipe.get_resized_size(*image.size))) >= 0
            )
            if is_plain and content.endswith(_END_OF_IMAGE):
                return CompressedFile(content, image.width * image.height)
    return None


def resize_and_crop(images: Tensor, recipe: Recipe) -> Tensor:
    """Apply `recipe` to uint8 (images, height, width, 3), as two matrix products."""
    count, height, width, _ = images.shape
    resized_width, resized_height = recipe.get_resized_size(width, height)
    left, top, right, bottom = recipe.get_crop_box(resized_width, resized_height)
    mode, device = recipe.interpolation, images.device
    across = _get_filter_matrix(width, resized_width, mode, device)[left:right]
    down = _get_filter_matrix(height, resized_height, mode, device)[top:bottom]
    planes = images.permute(0, 1, 3, 2).to(across.dtype, memory_format=torch.contiguous_format)
    # Pillow, too, rounds and clips between its two passes.
    narrow = F.linear(planes, across).round_().clamp_(0, 255).view(count, height, -1)
    resized = torch.bmm(down.expand(count, -1, -1), narrow).round_().clamp_(0, 255)
    resized_planes: Tensor = resized.unflatten(2, (3, -1))
    return resized_planes.mT.to(torch.uint8, memory_format=torch.contiguous_format)


@functools.lru_cache(maxsize=512)
def _get_filter_matrix(length: int, resized_length: int, mode: str, device: torch.device) -> Tensor:
    """(resized_length, length): Pillow's antialiasing filter, applied to the identity matrix."""
    identity = torch.eye(length, device=device)[None, None]
    matrix: Tensor = F.interpolate(identity, (resized_length, length), mode=mode, antialias=True)
    if device.type == "cuda":
        matrix = matrix.half()
        # Other threads read it on their own streams.
        torch.cuda.current_stream(device).synchronize()
    return matrix[0, 0]


class JpegDecoder:
    """Fills the blank rows of batches on `device`, while the model runs on earlier ones."""

    def __init__(
        self, recipe: Recipe, device: torch.device, reread: Callable[[Batch], list[Batch]]
    ) -> None:
        """`reread` decodes a batch's files with Pillow; it is called if the device rejects one."""
        self._recipe, self._device, self._reread = recipe, device, reread
        self._thread_state = threading.local()

    def decode_batches(self, batches: Iterable[CompressedBatch]) -> Iterator[Batch]:
        """The decoded batches, in order, ready for the stream that is current on iteration."""
        stream = torch.cuda.current_stream(self._device)
        pending: deque[Future[list[Batch]]] = deque()
        with ThreadPoolExecutor(_THREAD_COUNT, "dnnfl-jpeg", self._start_thread) as pool:
            for batch in batches:
                pending.append(pool.submit(self._decode_batch, batch, stream))
                if len(pending) > _THREAD_COUNT:
                    yield from pending.popleft().result()
            while pending:
                yield from pending.popleft().result()

    def _start_thread(self) -> None:
        from nvidia import nvimgcodec

        torch.cuda.set_stream(torch.cuda.Stream(self._device))
        self._thread_state.decoder = nvimgcodec.Decoder(self._device.index, max_num_cpu_threads=4)

    def _decode_batch(self, compressed: CompressedBatch, reader: torch.cuda.Stream) -> list[Batch]:
        batch = compressed.batch
        if not compressed.rows:
            return [batch]
        assert isinstance(batch.inputs, Tensor)
        pixels = torch.empty_like(batch.inputs, device=self._device)
        if decoded_rows := sorted(set(range(len(batch))) - set(compressed.rows)):
            pixels[decoded_rows] = batch.inputs[decoded_rows].to(self._device)
        files = compressed.content[:-1].split(compressed.lengths)
        step = max(1, _MAX_PIXEL_COUNT // max(compressed.pixel_counts))
        for start in range(0, len(files), step):
            part = slice(start, start + step)
            if not self._decode_files(files[part], compressed.rows[part], pixels):
                return self._reread(batch)
        pixels.record_stream(reader)
        return [replace(batch, inputs=pixels)]

    def _decode_files(self, files: Sequence[Tensor], rows: list[int], pixels: Tensor) -> bool:
        """Write each of `files` into its row of `pixels`; return whether all could be decoded."""
        stream = torch.cuda.current_stream(self._device)
        sources = [file.numpy() for file in files]
        images: list[Any] = self._thread_state.decoder.decode(
            sources, cuda_stream=stream.cuda_stream
        )
        if len(images) != len(files) or any(image is None for image in images):
            return False
        # The hardware decoder does not always follow stream order. So the host waits both before
        # the images are read, and before they are freed for the next call to overwrite.
        stream.synchronize()
        by_shape: dict[torch.Size, dict[int, Tensor]] = defaultdict(dict)
        for row, image in zip(rows, images, strict=True):
            tensor = from_dlpack(image.to_dlpack(stream.cuda_stream))
            by_shape[tensor.shape][row] = tensor
        groups = [torch.stack(list(group.values())) for group in by_shape.values()]
        resized = torch.cat([resize_and_crop(group, self._recipe) for group in groups])
        pixels[[row for group in by_shape.values() for row in group]] = resized
        stream.synchronize()
        return True
