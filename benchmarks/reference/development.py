"""The porting faults and healthy copies on which the comparison was developed."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.reference.cases import (
    ATTENTION_OPERATIONS,
    LAYOUT_OPERATIONS,
    CaseList,
    Port,
    TransformersVit,
    fold_batch_norms,
    match_modules,
    match_operations,
    merge_adapters,
    remove_channels,
)

CASES = CaseList()


# Weights


@CASES.add("resnet", r"layer2\.0\.conv2", cause="flip")
@CASES.add("unet", r"decode\d\.up", cause="flip")
def flip_kernels(port: Port, pattern: str) -> str:
    for name in port.find_modules(pattern):
        port.transform_tensor(f"{name}.weight", lambda weight: weight.flip(2, 3))
    return match_modules(pattern)


@CASES.add("bert", r"bert\.encoder\.layer\.1\.attention\.output\.dense", cause="transpos")
@CASES.add("convnext", r".*\.conv_dw", cause="transpos")
@CASES.add("distilgpt2", r"transformer\.h\.\d\.attn\.c_proj", cause="transpos")
def transpose_weights(port: Port, pattern: str) -> str:
    for name in port.find_modules(pattern):
        port.transform_tensor(f"{name}.weight", lambda weight: weight.mT)
    return match_modules(pattern)


@CASES.add("vit", "blocks.1.attn.qkv", cause="bias")
@CASES.add("grid-detector", "lateral2", cause="bias")
def drop_bias(port: Port, name: str) -> str:
    port.get_module(name).bias = None
    return match_modules(name)


@CASES.add("vit", 4, cause="interleav|order|permut")
@CASES.add("deit-tiny", 3, cause="interleav|order|permut")
def interleave_qkv(port: Port, head_count: int) -> str:
    """The checkpoint stores query, key and value head by head, as Megatron does."""
    for name in port.find_modules(r".*\.qkv"):
        for key in (f"{name}.weight", f"{name}.bias"):
            port.transform_tensor(key, lambda t: t.unflatten(0, (3, head_count, -1)).swapaxes(0, 1))
    return match_modules(r".*\.qkv")


@CASES.add("llama", cause="interleav|rotary|order|permut")
def interleave_rotary_rows(port: Port) -> str:
    for name in port.find_modules(r".*\.[qk]_proj"):
        port.transform_tensor(f"{name}.weight", lambda t: t.view(-1, 2, 4, 32).transpose(1, 2))
    return match_modules(r".*\.[qk]_proj")


@CASES.add("lstm", "lstm", [0, 2, 1, 3], cause="gate|order")
@CASES.add("gru", "gru", [1, 0, 2], cause="gate|order")
def reorder_gates(port: Port, name: str, order: list[int]) -> str:
    for key, _ in port.get_module(name).named_parameters(name):
        port.transform_tensor(key, lambda tensor: tensor.unflatten(0, (len(order), -1))[order])
    return match_modules(name)


@CASES.add("mobilenet", "features.5.block.1.1", "features.5.block.1.0", cause="default|initial")
@CASES.add("resnet18", "layer3.0.downsample.1", "layer3.0.downsample.0", cause="default|initial")
def reset_statistics(port: Port, norm: str, convolution: str) -> str:
    port.get_module(norm).reset_running_stats()
    return match_modules(norm, convolution)


@CASES.add("bert", "bert.pooler.dense", cause="initial")
@CASES.add("fcos", "head.classification_head.cls_logits", cause="initial")
@CASES.add("detr", "model.input_projection", cause="initial")
def skip_loading(port: Port, name: str) -> str:
    port.get_module(name).reset_parameters()
    return match_modules(name)


@CASES.add("gpt2", cause="initial")
def untie_head(port: Port) -> str:
    port.model.lm_head = nn.Linear(32, port.model.config.vocab_size, bias=False)
    return match_modules("lm_head")


@CASES.add("speech", "positions", cause="interleav|order|permut")
def interleave_sinusoids(port: Port, key: str) -> str:
    port.transform_tensor(key, lambda table: table.view(12, 2, 16).mT)
    return f"{match_modules(key)}|{match_operations('', 'add')}"


@CASES.add("vit")
def transpose_position_grid(port: Port) -> str:
    grid = port.model.pos_embed[0, 1:]
    grid.copy_(grid.view(4, 4, -1).transpose(0, 1).reshape(16, -1))
    return match_modules("pos_embed")


# Arguments


@CASES.add("resnet", r".*bn\d|.*downsample\.1", r".*conv\d|.*downsample\.0", cause="eps")
@CASES.add("minilm", r".*LayerNorm", cause="eps")
def change_epsilon(port: Port, pattern: str, *convolutions: str) -> str:
    """Keras's default, 1e-3."""
    for norm in port.find_modules(pattern).values():
        norm.eps = 1e-3
    port.options["tolerance"] = 1e-4
    return match_modules(pattern, *convolutions)


@CASES.add("resnet", cause="stride")
def move_stride(port: Port) -> str:
    """The stride is on the block's other convolution, as between ResNet v1 and v1.5."""
    block = port.get_module("layer2.0")
    block.conv1.stride, block.conv2.stride = (1, 1), (2, 2)
    return match_modules(r"layer2\.0\.conv[12]")


@CASES.add("unet", "resize", cause="align_corners")
def align_corners(port: Port, name: str) -> str:
    port.get_module(name).align_corners = True
    return match_modules(name)


@CASES.add("unet", cause="count_include_pad")
def exclude_padding_from_average(port: Port) -> str:
    port.model.pool2.count_include_pad = False
    return match_modules("pool2")


@CASES.add("gru", "gru", cause="batch")
@CASES.add("speech", "layers.1.self_attn", cause="batch")
def unset_batch_first(port: Port, name: str) -> str:
    port.get_module(name).batch_first = False
    return match_modules(name)


@CASES.add("mobilenet", "features.2.block.1.0", cause="pad")
def pad_like_tensorflow(port: Port, name: str) -> str:
    """`SAME` padding of a convolution with stride 2 adds pixels on the right and bottom only."""

    def forward(self: nn.Conv2d, x: Tensor) -> Tensor:
        return F.conv2d(F.pad(x, (0, 1, 0, 1)), self.weight, self.bias, 2, groups=self.groups)

    port.replace_forward(name, forward)
    return match_modules(name)


@CASES.add("llama")
def change_rotary_base(port: Port) -> str:
    port.model.model.rotary_emb.inv_freq.copy_(500_000 ** -(torch.arange(4) / 4))
    return match_modules(r"model\.rotary_emb")


@CASES.add("t5", r".*SelfAttention", 8**-0.5, cause="scal")
@CASES.add("gpt2", r"transformer\.h\.1\.attn", 1.0, cause="scal")
def change_attention_scale(port: Port, pattern: str, scale: float) -> str:
    for attention in port.find_modules(pattern).values():
        attention.scaling = scale
    return match_operations(pattern, *ATTENTION_OPERATIONS)


# Code


@CASES.add("vit", r".*\.act", nn.GELU("tanh"), cause="approximate|tanh")
@CASES.add("detr", r"model\.decoder\.layers\.1\.mlp\.activation_fn", nn.GELU(), cause="gelu")
@CASES.add("mobilenet", r".*\.scale_activation", nn.Sigmoid(), cause="sigmoid")
def replace_activation(port: Port, pattern: str, activation: nn.Module) -> str:
    for name in port.find_modules(pattern):
        port.replace_forward(name, lambda _, x: activation.forward(x))
    port.options["tolerance"] = 2e-5
    return match_modules(pattern)


@CASES.add("convnext", "stages.2.blocks.1")
def omit_residual(port: Port, name: str) -> str:
    def forward(self: Any, x: Tensor) -> Tensor:
        branch = self.mlp(self.norm(self.conv_dw(x).permute(0, 2, 3, 1))).permute(0, 3, 1, 2)
        return branch.mul(self.gamma.reshape(1, -1, 1, 1))

    port.replace_forward(name, forward)
    return match_operations(name, "add")


@CASES.add("unet", "decode2")
def swap_concatenation(port: Port, name: str) -> str:
    def forward(self: Any, x: Tensor, skip: Tensor) -> Tensor:
        return F.silu(self.norm(self.conv(torch.cat([skip, self.up(x)], 1))))

    port.replace_forward(name, forward)
    return match_operations(name, "cat")


@CASES.add("bert", cause="mask")
def ignore_padding_mask(port: Port) -> str:
    port.model.bert.register_forward_pre_hook(
        lambda _, arguments, keywords: (arguments, keywords | {"attention_mask": None}),
        with_kwargs=True,
    )
    return match_operations(r".*\.attention\.self", *ATTENTION_OPERATIONS)


@CASES.add("lstm", cause="random|dropout")
def leave_dropout_on(port: Port) -> str:
    port.replace_forward("dropout", lambda self, x: F.dropout(x, self.p))
    return match_modules("dropout")


@CASES.add("resnet", "layer3.0.bn2", "layer3.0.conv2", cause="batch|training")
def use_batch_statistics(port: Port, name: str, convolution: str) -> str:
    norm = port.get_module(name)
    norm.running_mean = norm.running_var = None
    return match_modules(name, convolution)


@CASES.add("grid-detector")
def reshape_without_transpose(port: Port) -> str:
    def forward(self: Any, offsets: Tensor) -> Tensor:
        centers = offsets[:, :2].sigmoid() + self.grid
        return 4 * torch.cat([centers, F.softplus(offsets[:, 2:])], 1).reshape(-1, 64, 4)

    port.replace_forward("decoder", forward)
    return match_operations("decoder", *LAYOUT_OPERATIONS)


@CASES.add("vit", cause="float16|overflow")
def overflow_attention_scores(port: Port) -> str:
    """Query times key exceeds the range of float16 in one block's manual attention."""
    for model in (port.model, port.reference):
        attention = model.blocks[1].attn
        attention.fused_attn = False
        attention.qkv.weight[:64] *= 300
    port.model.half()
    return match_operations(r"blocks\.1\.attn", *ATTENTION_OPERATIONS)


# Graphs that differ


@CASES.add("resnet", cause="bias")
def fold_without_mean(port: Port) -> str:
    port.model.layer2[1].bn1.running_mean.zero_()
    fold_batch_norms(port.model)
    return match_modules(r"layer2\.1\.(conv|bn)1")


@CASES.add("llama", r".*\.[qv]_proj", r".*\.v_proj")
@CASES.add("bert", r".*\.(query|value)", r".*\.1\.attention\.self\.query")
def merge_adapter_without_scale(port: Port, adapted: str, faulty: str) -> str:
    updates = merge_adapters(port, adapted)
    for name, layer in port.find_modules(faulty).items():
        layer.weight -= updates[name] / 2
    return match_modules(faulty)


@CASES.add("vit", cause="scal|factor")
def scale_manual_attention_by_width(port: Port) -> str:
    for block in port.model.blocks:
        block.attn.fused_attn = False
    port.model.blocks[2].attn.scale = 32**-0.5
    return match_operations(r"blocks\.2\.attn", *ATTENTION_OPERATIONS)


@CASES.add("vit")
def swap_key_and_value_across_libraries(port: Port) -> str:
    port.model = TransformersVit(port.reference)
    attention = port.get_module("network.vit.layers.1.attention")
    attention.k_proj, attention.v_proj = attention.v_proj, attention.k_proj
    return match_modules(r"network\.vit\.layers\.1\.attention\.[kv]_proj")


@CASES.add("resnet")
def keep_wrong_channels(port: Port) -> str:
    remove_channels(port, "layer1.0")
    remove_channels(port, "layer2.1", offset=1)
    return match_modules(r"layer2\.1\.conv2")


# Several faults


@CASES.add("unet")
def combine_weight_and_argument_faults(port: Port) -> list[str]:
    return [
        flip_kernels(port, r"down2\.0"),
        drop_bias(port, "decode1.conv"),
        align_corners(port, "resize"),
    ]


@CASES.add("gpt2")
def combine_attention_faults(port: Port) -> list[str]:
    return [
        change_attention_scale(port, r"transformer\.h\.0\.attn", 1.0),
        transpose_weights(port, r"transformer\.h\.2\.attn\.c_proj"),
    ]


# Healthy copies


@CASES.add("resnet", torch.float16)
@CASES.add("llama", torch.bfloat16)
@CASES.add("lstm", torch.bfloat16)
@CASES.add("swin", torch.float16)
@CASES.add("resnet18", torch.bfloat16)
@CASES.add("minilm", torch.float16)
def cast_correctly(port: Port, dtype: torch.dtype) -> list[str]:
    port.model.to(dtype)
    return []


@CASES.add("convnext")
def use_channels_last(port: Port) -> list[str]:
    port.model.to(memory_format=torch.channels_last)
    return []


@CASES.add("mobilenet")
def fold_correctly(port: Port) -> list[str]:
    fold_batch_norms(port.model)
    return []


@CASES.add("vit")
def compile_model(port: Port) -> list[str]:
    port.model = torch.compile(port.model, backend="aot_eager")
    return []


@CASES.add("llama", r".*\.[qv]_proj")
def merge_correctly(port: Port, pattern: str) -> list[str]:
    merge_adapters(port, pattern)
    return []


@CASES.add("vit")
def convert_correctly(port: Port) -> list[str]:
    port.model = TransformersVit(port.reference)
    return []
