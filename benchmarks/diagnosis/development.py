"""The subjects and kinds of fault on which the diagnosis was developed."""

from benchmarks.diagnosis.cases import MUTATION_OPERATORS, VARIANTS, Plan
from benchmarks.diagnosis.causes import FURTHER_CAUSES
from dnnfl_fast.evaluation import CAUSES

SEED = 100
CAUSES.update(FURTHER_CAUSES)
_CHANNEL_KINDS = (*MUTATION_OPERATORS, "random-filter", "filter-zero-point", "collapsed-variance")
_ALL_KINDS = dict.fromkeys(CAUSES, 1) | dict.fromkeys(_CHANNEL_KINDS, 2)
# Only MNIST's pixels lie in [0, 1].
_CIFAR_KINDS = {kind: count for kind, count in _ALL_KINDS.items() if kind != "signed-pixels"}
_FURTHER_KINDS = dict.fromkeys(FURTHER_CAUSES, 1) | dict.fromkeys(_CHANNEL_KINDS, 1)
_LAYER_KINDS = dict.fromkeys(
    (
        "initial-weights",
        "weight-noise",
        "weight-scale",
        "reshaped-weights",
        "unsigned-weights",
        "transposed-kernels",
        "truncated-tensor",
    ),
    1,
)
PLANS = [
    Plan("mnist-plain", _ALL_KINDS, VARIANTS),
    Plan("mnist-bn", _ALL_KINDS, VARIANTS),
    Plan("mnist-mlp", dict.fromkeys(_CHANNEL_KINDS, 1), ("as given", "noise", "pruned")),
    Plan("mnist-groupnorm", _FURTHER_KINDS, ("as given", "blur", "pruned")),
    Plan("mnist-dropout", healthy=("as given", "low contrast")),
    Plan("mnist-vit", _LAYER_KINDS, ("as given", "noise", "pruned")),
    Plan("cifar-plain", _CIFAR_KINDS, VARIANTS),
    Plan("cifar-bn", _CIFAR_KINDS, VARIANTS),
    Plan("vit_tiny_patch16_224.augreg_in21k_ft_in1k@128", _LAYER_KINDS),
    Plan("resnet18.a1_in1k@128", dict.fromkeys(_CHANNEL_KINDS, 1)),
    Plan("distilbert", _LAYER_KINDS),
    Plan("resnet34.a1_in1k@128"),
    Plan("mobilenetv2_100.ra_in1k@160", healthy=("as given", "noise")),
    Plan("densenet121.ra_in1k@128"),
    Plan("convnext_atto.d2_in1k@160"),
    Plan("resnet50.tv_in1k@128", dict.fromkeys(("NAI", "SCALE", *_CHANNEL_KINDS[-3:]), 1)),
]
