"""Seeds, inputs, models and kinds of fault that had no part in developing the diagnosis.

ResNet-18 (`a1`), ResNet50 (`tv`), VGG16 and DistilBERT have the same weights as in development,
with other inputs and faults. The costlier pretrained models get 125 of the 250 photographs.
"""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from benchmarks.diagnosis import held_out_scenarios as scenarios
from benchmarks.diagnosis import summary
from benchmarks.diagnosis.cases import MUTATION_OPERATORS, CaseBuilder, Expectation, Plan
from benchmarks.diagnosis.causes import FURTHER_CAUSES
from benchmarks.diagnosis.held_out_causes import NEW_CAUSES
from dnnfl_fast.evaluation import CAUSES

SEED = 200
CAUSES.update(FURTHER_CAUSES | NEW_CAUSES)

_RESNET18 = "resnet18.a1_in1k@128"
_RESNET18_TV = "resnet18.tv_in1k@128x125"
_RESNET50 = "resnet50.tv_in1k@112x125"
_VGG16 = "vgg16.tv_in1k@64x125"
_VIT = "vit_small_patch16_224.augreg_in21k_ft_in1k@112x125"
_MOBILENET = "mobilenetv4_conv_small.e2400_r224_in1k@160"
_EARLY_LAYERS = {_RESNET50: r"conv1|layer[12]", _VGG16: r"features\.(\d|1[0-4])$"}
"""To save screening time: few channel faults in later layers are harmful."""
_SMALL_WITH_NORM = (
    "mnist-bn cifar-bn mnist-residual-bn cifar-residual-bn cifar-depthwise-bn mnist-mlp-bn "
    "mnist-maxpool-bn"
).split()
_SMALL_WITHOUT_NORM = (
    "mnist-plain cifar-plain mnist-lenet cifar-maxpool mnist-residual mnist-depthwise "
    "mnist-layernorm"
).split()

_WEIGHT_CAUSES = "random-filter bit-flip copied-channel filter-zero-point truncated-filter".split()
_NORM_CAUSES = "stuck-channel negated-scale collapsed-variance nan-statistics".split()
_LAYER_KINDS = (
    "initial-weights weight-noise weight-scale reshaped-weights unsigned-weights "
    "transposed-kernels truncated-tensor"
).split()
_KNOWN_KINDS = {
    "mnist-bn": "stale-statistics signed-pixels",
    "cifar-bn": "lost-shift epsilon missing-normalization padding",
    "mnist-residual-bn": "overwritten-statistics stride initial-weights",
    "cifar-residual-bn": "default-statistics channel-order double-normalization float16-overflow",
    "cifar-depthwise-bn": "deviation-for-variance flipped-kernels bgr delayed-statistics",
    "mnist-mlp-bn": "swapped-scale-and-shift all-negated-means transposed-kernels",
    "mnist-maxpool-bn": "saturated-layer labels-off-by-one",
    "mnist-plain": "dropout-left-on shortcut",
    "cifar-plain": "quantization unsigned-weights",
    "mnist-lenet": "input-range all-transposed-kernels",
    "cifar-maxpool": "weight-noise label-order",
    "mnist-residual": "dead-layer reshaped-weights",
    "mnist-depthwise": "weight-scale pruning",
    "mnist-layernorm": "truncated-tensor",
}
_NEW_KINDS = {
    "norm-folded-twice": "cifar-bn mnist-mlp-bn",
    "unnormalized-statistics": "cifar-depthwise-bn mnist-residual-bn",
    "duplicated-layer": "cifar-residual-bn mnist-residual",
    "foreign-adapter": "mnist-vit cifar-plain",
    "reversed-channel-scales": "cifar-depthwise-bn mnist-depthwise",
    "swapped-nibbles": "mnist-lenet cifar-residual-bn",
    "bfloat16-as-float16": "mnist-layernorm mnist-bn",
    "interleaved-pixels": "cifar-maxpool cifar-bn",
    "inverted-pixels": "mnist-plain mnist-residual-bn",
}
_HEALTHY_SHIFTS = {
    _MOBILENET: ("partly gray", "partly sideways", "gamma"),
    _RESNET18_TV: ("partly occluded",),
    "mnist-bn": ("partly blank", "translated"),
    "cifar-bn": ("partly foggy", "pixelated"),
    "mnist-residual-bn": ("impulse noise", "three classes"),
    "cifar-residual-bn": ("partly gray", "gamma", "pruned"),
    "cifar-depthwise-bn": ("partly random", "rotated"),
    "mnist-mlp-bn": ("partly occluded",),
    "mnist-maxpool-bn": ("partly sideways", "pruned"),
    "mnist-plain": ("partly mislabelled", "rotated"),
    "cifar-plain": ("partly blank", "three classes"),
    "mnist-lenet": ("partly foggy", "pruned"),
    "cifar-maxpool": ("partly occluded", "impulse noise"),
    "mnist-residual": ("partly random",),
    "mnist-depthwise": ("pixelated",),
    "mnist-vit": ("translated", "partly sideways"),
    "minilm": ("partly mislabelled",),
}
_HEALTHY_SUBJECTS = (
    *_SMALL_WITH_NORM,
    *(_RESNET18, _VIT, "distilbert", "minilm"),
    *_SMALL_WITHOUT_NORM,
    *(_RESNET50, _VGG16, "resnet50.a1_in1k@112x125"),
    *"mnist-dropout cifar-dropout mnist-spatial-dropout mnist-mlp-dropout mnist-mlp-dropout-bn "
    "mnist-pruned-weights mnist-pruned-filters mnist-regularized mnist-instancenorm "
    "mnist-groupnorm mnist-sigmoid mnist-mlp-relu mnist-mixer mnist-vit".split(),
)


def _alternate_kinds(causes: Sequence[str]) -> Iterator[str]:
    """Yield a mutation operator and one of `causes` in turn, without end."""
    pairs = zip(itertools.cycle(MUTATION_OPERATORS), itertools.cycle(causes))
    return itertools.chain.from_iterable(pairs)


def _plan_channel_faults(
    group: str, causes: Sequence[str], counts: Mapping[str, int]
) -> list[list[Plan]]:
    """Return the plans of each subject, with at most `counts[subject]` faults in all."""
    kinds = _alternate_kinds(causes)
    return [
        [
            Plan(
                subject,
                {kind: kind_count},
                (),
                group=group,
                layer_pattern=_EARLY_LAYERS.get(subject, ""),
            )
            for kind, kind_count in Counter(itertools.islice(kinds, count)).items()
        ]
        for subject, count in counts.items()
    ]


def _plan_scenario(
    kind: str,
    is_expected: Expectation | None,
    builders: Mapping[str, CaseBuilder | None],
    group: str = summary.SCENARIOS,
) -> list[Plan]:
    """Plan one case for each subject in `builders`. None draws it from `CAUSES[kind]`."""
    return [
        Plan(subject, {kind: 1}, (), {kind: builder} if builder else {}, group, is_expected)
        for subject, builder in builders.items()
    ]


def _plan_scenarios() -> list[list[Plan]]:
    small_cnns = ("cifar-residual-bn", "cifar-maxpool")
    return [
        [
            Plan(subject, group=summary.SCENARIOS, is_expected=scenarios.is_unlocalized)
            for subject in (_MOBILENET, _RESNET18_TV, "inception_v3.tv_in1k@128x125")
        ],
        _plan_scenario(
            "slow-momentum",
            scenarios.is_localized,
            {
                "mnist-residual-bn": partial(scenarios.train_with_slow_momentum, 0.003),
                "mnist-maxpool-bn": partial(scenarios.train_with_slow_momentum, 0.002),
                "mnist-regularized": partial(scenarios.train_with_slow_momentum, 0.005),
                "mnist-mlp-bn": partial(scenarios.train_with_slow_momentum, 0.0005),
            },
        ),
        _plan_scenario(
            "high-learning-rate",
            scenarios.is_whole_layer_suspected,
            {
                "mnist-plain": partial(scenarios.train_with_high_rate, 0.5),
                "mnist-mlp-relu": partial(scenarios.train_with_high_rate, 1.0),
                "mnist-residual": partial(scenarios.train_with_high_rate, 0.1),
            },
        ),
        _plan_scenario(
            "global-pruning",
            scenarios.is_unlocalized_or_localized,
            {
                "cifar-residual-bn": partial(scenarios.prune_globally, 0.7),
                "mnist-residual": partial(scenarios.prune_globally, 0.8),
                "cifar-maxpool": partial(scenarios.prune_globally, 0.85),
                _RESNET18_TV: partial(scenarios.prune_globally, 0.75),
            },
        ),
        _plan_scenario(
            "averaged-without-statistics",
            scenarios.is_localized,
            {
                "mnist-maxpool-bn": partial(scenarios.train_with_averaging, 0.98),
                "mnist-residual-bn": partial(scenarios.train_with_averaging, 0.95),
            },
        ),
        _plan_scenario(
            "all-default-statistics",
            scenarios.is_localized,
            dict.fromkeys(("cifar-depthwise-bn", _MOBILENET)),
        ),
        _plan_scenario(
            "no-weights-loaded",
            scenarios.is_reported_untrained,
            dict.fromkeys(
                ("cifar-depthwise-bn", "mnist-vit", "cifar-maxpool", _MOBILENET),
                scenarios.skip_loading,
            ),
        ),
        _plan_scenario(
            "flatten-order",
            scenarios.is_suspected,
            dict.fromkeys(("mnist-lenet", "mnist-maxpool-bn", *small_cnns)),
        ),
        _plan_scenario(
            "all-flipped-kernels",
            scenarios.is_localized,
            dict.fromkeys(("mnist-lenet", "cifar-depthwise-bn", *small_cnns)),
        ),
        _plan_scenario(
            "bgr-inputs",
            scenarios.is_blamed_on_inputs,
            dict.fromkeys(
                ("cifar-depthwise-bn", _MOBILENET, *small_cnns), scenarios.swap_red_and_blue
            ),
        ),
    ]


def _interleave_plans(sequences: Sequence[Sequence[Plan]]) -> list[Plan]:
    """Merge `sequences` so that a prefix of the result has about the same fraction of each."""
    positions = [
        ((index + (offset + 0.5) / len(sequences)) / len(plans), plan)
        for offset, plans in enumerate(sequences)
        for index, plan in enumerate(plans)
    ]
    return [plan for _, plan in sorted(positions, key=lambda pair: pair[0])]


_WITH_NORM = _plan_channel_faults(
    summary.CHANNELS_WITH_NORM,
    (*_WEIGHT_CAUSES, *_NORM_CAUSES),
    {_RESNET18: 14, _RESNET50: 8}
    | dict.fromkeys(_SMALL_WITH_NORM, 5)
    | {"cifar-dropout": 3, "mnist-regularized": 2},
)
_WITHOUT_NORM = _plan_channel_faults(
    summary.CHANNELS_WITHOUT_NORM,
    _WEIGHT_CAUSES,
    {_VGG16: 6}
    | dict.fromkeys(_SMALL_WITHOUT_NORM, 5)
    | dict.fromkeys(("mnist-groupnorm", "mnist-mlp-relu", "mnist-sigmoid"), 4),
)
_ORDERED_PLANS = _interleave_plans(
    [
        _interleave_plans(_WITH_NORM),
        _interleave_plans(_WITHOUT_NORM),
        [
            Plan(subject, {kind: 1}, (), group=summary.TRANSFORMER_LAYERS)
            for kind, subject in itertools.product(_LAYER_KINDS, (_VIT, "distilbert"))
        ],
        [
            Plan(subject, {kind: 1}, (), group=summary.KNOWN_KINDS)
            for subject, kinds in _KNOWN_KINDS.items()
            for kind in kinds.split()
        ],
        [
            Plan(subject, {kind: 1}, (), group=summary.NEW_KINDS)
            for kind, subjects in _NEW_KINDS.items()
            for subject in subjects.split()
        ]
        + _plan_scenario(
            "ignored-class",
            None,
            {
                "mnist-bn": partial(scenarios.train_without_class, 0),
                "mnist-lenet": partial(scenarios.train_without_class, 9),
            },
            summary.NEW_KINDS,
        ),
        _interleave_plans(_plan_scenarios()),
        [Plan(subject, group=summary.HEALTHY) for subject in _HEALTHY_SUBJECTS],
        [
            Plan(subject, healthy=variants, group=summary.HEALTHY)
            for subject, variants in _HEALTHY_SHIFTS.items()
        ],
    ]
)
PLANS = [
    dataclasses.replace(plan, screens_by_margin="@" in plan.subject) for plan in _ORDERED_PLANS
]
