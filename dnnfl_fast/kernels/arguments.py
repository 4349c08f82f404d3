"""The kernels' arguments and constants, field for field as in csrc/core."""

import struct
from itertools import chain
from typing import NamedTuple, Protocol

import torch

PLANES = 8
LANES = 128
TILE = PLANES * LANES
WORD_BITS = 64
MAX_SOURCES = 48
MAX_GRID_ROWS = 65535
WARP_PIXELS, WARP_CHANNELS = 32, 64
"""The outputs that one warp of a `BitConvolutionJob` computes."""
SHARE = 1 << 16
"""Elements in one task of a channel sum."""

FORMATS = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2}
FORMS = {torch.int64: 0, torch.int16: 1, torch.int32: 2}
"""Marks as bits, as sections and as ids."""
FORMULAS = ("tarantula", "ochiai", "jaccard", "dstar")
PASSED, FAILED, EXCLUDED = range(3)


class ScanSource(NamedTuple):
    data: int
    other: int
    row_stride: int
    channels: int
    positions: int
    interleaved: int
    offset: int
    site: int
    first_task: int


class Scan(NamedTuple):
    rows: int
    format: int
    threshold: int
    tasks: int
    out: int
    out_stride: int
    plane_stride: int
    flags: int
    flag_stride: int
    sources: list[ScanSource]


class Count(NamedTuple):
    bits: int
    rows: int
    tiles: int
    outcomes: int
    staged: int


class Score(NamedTuple):
    ep: int
    ef: int
    spans: int
    span_count: int
    formulas: int
    scores: int
    score_stride: int
    peaks: int
    ties: int


class WinogradJob(NamedTuple):
    input: int
    height: int
    width: int
    channels: int
    padding_y: int
    padding_x: int
    output: int
    out_channels: int
    bias: int
    residual: int
    relu: int
    first: int = 0
    patches: int = 0
    transformed: int = 0


class ConvolutionJob(NamedTuple):
    input: int
    output: int
    weights: int
    bias: int
    residual: int
    scale: int
    activation: int
    images: int
    height: int
    width: int
    channels: int
    out_height: int
    out_width: int
    out_channels: int
    groups: int
    filter_height: int
    filter_width: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int
    may_skip_zeros: int = 0


class DirectJob(NamedTuple):
    layer: ConvolutionJob
    is_planar: int
    means: int


class BitConvolutionJob(NamedTuple):
    layer: ConvolutionJob
    format: int
    threshold: int
    bits: int
    bit_stride: int
    flags: int
    flag_stride: int


class DepthwiseJob(NamedTuple):
    layer: ConvolutionJob
    means: int
    expansion_weights: int = 0
    expansion_bias: int = 0
    expansion_activation: int = 0
    expansion_depth: int = 0


class Heads(NamedTuple):
    data: int
    row_stride: int
    head_stride: int
    token_stride: int


class AttentionJob(NamedTuple):
    query: Heads
    key: Heads
    value: Heads
    output: int
    scale: int
    rows: int
    head_count: int
    query_count: int
    key_count: int
    depth: int


class Pool(NamedTuple):
    format: int
    input: int
    output: int
    rows: int
    loads: int
    height: int
    width: int
    out_height: int
    out_width: int
    size: int
    stride: int
    padding: int
    average: int


class Gate(NamedTuple):
    format: int
    data: int
    size: int
    bits: int


class MarkJob(NamedTuple):
    table: int
    layers: int
    rows: int
    neurons: int
    flags: int
    out: int
    out_stride: int
    low: int
    high: int
    number: int


class Cover(NamedTuple):
    form: int
    marks: int
    rows: int
    columns: int
    stride: int
    covered: int
    words: int
    totals: int = 0
    gains: int = 0
    heap: int = 0
    open: int = 0
    picks: int = 0
    steps: int = 0


_CpuJob = WinogradJob | ConvolutionJob | DirectJob | DepthwiseJob | AttentionJob
Job = Scan | Count | Score | Gate | MarkJob | Cover | Pool | BitConvolutionJob | _CpuJob


class Backend(Protocol):
    """Runs kernels on memory that the caller has validated."""

    name: str

    def run(self, kernel: str, job: Job, device: torch.device) -> None: ...


def encode_job(job: Job) -> bytes:
    """The job as its C struct."""
    if isinstance(job, (DirectJob, DepthwiseJob, BitConvolutionJob)):
        return _encode_fields(*job.layer, *job[1:])
    if isinstance(job, AttentionJob):
        return _encode_fields(*job.query, *job.key, *job.value, *job[3:])
    if not isinstance(job, Scan):
        return _encode_fields(*job)
    fields = (*job[:-1], len(job.sources), *chain.from_iterable(job.sources))
    unused = 8 * len(ScanSource._fields) * (MAX_SOURCES - len(job.sources))
    return _encode_fields(*fields) + bytes(unused)


def _encode_fields(*fields: int) -> bytes:
    return struct.pack(f"{len(fields)}q", *fields)
