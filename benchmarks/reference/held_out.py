"""Kinds of porting fault, and healthy copies, that had no part in developing the comparison."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.reference import development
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


@CASES.add("convnext", "stages.1.downsample.1")
@CASES.add("deit-tiny", "patch_embed.proj")
def reshape_flax_kernel(port: Port, name: str) -> str:
    """A kernel stored as (height, width, input, output) is reshaped, not permuted."""
    port.transform_tensor(f"{name}.weight", lambda weight: weight.permute(2, 3, 1, 0))
    return match_modules(name)


@CASES.add("llama", r".*norm")
@CASES.add("t5", r"encoder\.final_layer_norm")
def omit_unit_offset(port: Port, pattern: str) -> str:
    """The checkpoint stores each normalization's scale minus one, as Gemma's does."""
    for norm in port.find_modules(pattern).values():
        norm.weight -= 1
    return match_modules(pattern)


@CASES.add("llama", "model.layers.1.mlp.gate_proj", "model.layers.1.mlp.up_proj")
@CASES.add("swin", "layers.1.blocks.0.norm1", "layers.1.blocks.0.norm2")
@CASES.add("minilm", "encoder.layer.4.attention.self.query", "encoder.layer.4.attention.self.key")
def swap_checkpoint_keys(port: Port, first: str, second: str) -> str:
    for name, source in ((first, second), (second, first)):
        port.get_module(name).load_state_dict(port.reference.get_submodule(source).state_dict())
    return match_modules(first, second)


@CASES.add("lstm")
def add_forget_bias_twice(port: Port) -> str:
    """TensorFlow's `forget_bias` of 1 is added to a checkpoint that already includes it."""
    for key, bias in port.model.lstm.named_parameters():
        if key.startswith("bias_ih"):
            bias[24:48] += 1
    return match_modules("lstm")


@CASES.add("bert", "bert.embeddings.position_embeddings")
@CASES.add("distilgpt2", "transformer.wpe")
def offset_position_table(port: Port, name: str) -> str:
    """Positions start at row 2, as in RoBERTa and OPT."""
    port.transform_tensor(f"{name}.weight", lambda table: table.roll(-2, 0))
    return match_modules(name)


@CASES.add("grid-detector", "stage2.1", "stage2.0")
@CASES.add("resnet18", "layer2.1.bn2", "layer2.1.conv2")
def store_inverse_deviation(port: Port, norm: str, convolution: str) -> str:
    """`running_var` holds 1 / sqrt(variance), as Lasagne stores it."""
    port.get_module(norm).running_var.rsqrt_()
    return match_modules(norm, convolution)


@CASES.add("grid-detector")
def index_grid_by_row(port: Port) -> str:
    port.transform_tensor("decoder.grid", lambda grid: grid.flip(0))
    return f"{match_modules('decoder.grid')}|{match_operations('decoder', 'add')}"


@CASES.add("swin", r".*\.relative_position_index")
def transpose_relative_positions(port: Port, pattern: str) -> str:
    for attention in port.find_modules(r".*\.attn").values():
        attention.relative_position_index = attention.relative_position_index.T.contiguous()
    table = r".*\.relative_position_bias_table"
    operations = match_operations(r".*\.attn", r"\w*getitem\w*", "index", *ATTENTION_OPERATIONS)
    return f"{match_modules(pattern, table)}|{operations}"


# Arguments


@CASES.add("unet", "down3.0", cause="dilation")
@CASES.add("fcos", "head.regression_head.conv.0", cause="dilation")
def change_dilation(port: Port, name: str) -> str:
    port.get_module(name).dilation = port.get_module(name).padding = (2, 2)
    return match_modules(name)


@CASES.add("unet", r"decode\d\.norm", cause="group")
@CASES.add("fcos", r"head\.classification_head\.conv\.1", cause="group")
def change_group_count(port: Port, pattern: str) -> str:
    for norm in port.find_modules(pattern).values():
        norm.num_groups = 2
    return match_modules(pattern)


@CASES.add("resnet", "maxpool", cause="ceil_mode|padding")
@CASES.add("detr", "model.backbone.model.embedder.pooler", cause="ceil_mode|padding")
def pool_like_caffe(port: Port, name: str) -> str:
    port.get_module(name).padding, port.get_module(name).ceil_mode = 0, True
    return match_modules(name)


@CASES.add("grid-detector", cause="mode|bilinear")
def change_interpolation(port: Port) -> str:
    port.model.upsample.mode = "bilinear"
    return match_modules("upsample")


@CASES.add("gru", cause="slope")
def use_default_slope(port: Port) -> str:
    def forward(self: Any, series: Tensor) -> Tensor:
        features = F.leaky_relu(self.conv(self.pad(series.transpose(1, 2))))
        return self.head(self.gru(features.transpose(1, 2))[0][:, -1])

    port.replace_forward("", forward)
    return match_operations("", "leaky_relu")


@CASES.add("gru", cause="pad")
def center_causal_padding(port: Port) -> str:
    port.model.pad.padding = (1, 1)
    return match_modules("pad")


@CASES.add("speech", cause="head")
def change_head_count(port: Port) -> str:
    attention = port.get_module("layers.0.self_attn")
    attention.num_heads, attention.head_dim = 2, 16
    return match_modules(r"layers\.0\.self_attn")


@CASES.add("detr")
def change_position_temperature(port: Port) -> str:
    port.model.model.position_embedding.temperature = 20
    return match_modules(r"model\.position_embedding")


# Code


@CASES.add("swin", cause="mask")
def omit_window_mask(port: Port) -> str:
    port.get_module("layers.0.blocks.1").attn_mask = None
    mask = match_modules(r"layers\.0\.blocks\.1\.attn_mask")
    return f"{mask}|{match_operations('layers.0.blocks.1.attn', *ATTENTION_OPERATIONS)}"


@CASES.add("swin")
def merge_patches_by_row(port: Port) -> str:
    def forward(self: Any, x: Tensor) -> Tensor:
        count, height, width, channels = x.shape
        x = F.pad(x, (0, 0, 0, width % 2, 0, height % 2))
        x = x.reshape(count, height // 2, 2, width // 2, 2, channels).permute(0, 1, 3, 2, 4, 5)
        return self.reduction(self.norm(x.flatten(3)))

    port.replace_forward("layers.1.downsample", forward)
    return match_operations(r"layers\.1\.downsample", *LAYOUT_OPERATIONS)


@CASES.add("vit", r"blocks\.\d\.norm2")
@CASES.add("gpt2", r"transformer\.ln_f")
def use_unbiased_variance(port: Port, pattern: str) -> str:
    """A handwritten layer normalization calls `std`, which divides by n - 1."""

    def forward(self: nn.LayerNorm, x: Tensor) -> Tensor:
        centered = x - x.mean(-1, keepdim=True)
        return self.weight * centered / (x.std(-1, keepdim=True) + self.eps) + self.bias

    for name in port.find_modules(pattern):
        port.replace_forward(name, forward)
    return match_modules(pattern)


@CASES.add("vit")
def pool_tokens_by_mean(port: Port) -> str:
    port.model.global_pool = "avg"
    return match_operations("", "mean", r"\w*getitem\w*", "select", "slice", "index")


@CASES.add("speech")
def scale_embeddings(port: Port) -> str:
    """The port multiplies by sqrt(width), as the original Transformer does."""

    def forward(self: Any, frames: Tensor) -> Tensor:
        return self.head(self.layers(self.projection(frames) * 32**0.5 + self.positions).mean(1))

    port.replace_forward("", forward)
    return match_operations("", "mul")


@CASES.add("resnet", "layer2.1")
def activate_before_residual(port: Port, name: str) -> str:
    def forward(self: Any, x: Tensor) -> Tensor:
        return self.act2(self.bn2(self.conv2(self.act1(self.bn1(self.conv1(x)))))) + x

    port.replace_forward(name, forward)
    return f"{match_modules(f'{name}.act2')}|{match_operations(name, 'add', 'iadd', 'relu')}"


@CASES.add("lstm", cause="softmax")
def apply_softmax_to_logits(port: Port) -> str:
    original = type(port.model).forward
    port.replace_forward("", lambda self, input_ids: original(self, input_ids).softmax(-1))
    return match_operations("", "softmax")


@CASES.add("t5", cause="float16|overflow")
def overflow_feed_forward(port: Port) -> str:
    """One output projection exceeds the range of float16, as in T5's large checkpoints."""
    name = "encoder.block.1.layer.1.DenseReluDense"
    for model in (port.model, port.reference):
        model.get_submodule(name).wi.weight *= 300
        model.get_submodule(name).wo.weight *= 300
    port.model.half()
    return match_modules(f"{name}.wo")


# Graphs that differ


def _unroll_gru(port: Port, is_reset_first: bool) -> None:
    def forward(self: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        state, states = x.new_zeros(len(x), self.hidden_size), []
        for step in F.linear(x, self.weight_ih_l0, self.bias_ih_l0).unbind(1):
            inputs = step.chunk(3, 1)
            hidden = F.linear(state, self.weight_hh_l0, self.bias_hh_l0).chunk(3, 1)
            reset, update = (inputs[0] + hidden[0]).sigmoid(), (inputs[1] + hidden[1]).sigmoid()
            if is_reset_first:
                recurrent = F.linear(reset * state, self.weight_hh_l0, self.bias_hh_l0)[:, 32:]
            else:
                recurrent = reset * hidden[2]
            state = (1 - update) * (inputs[2] + recurrent).tanh() + update * state
            states.append(state)
        return torch.stack(states, 1), state

    cell = type("UnrolledGru", (nn.Module,), {"forward": forward, "hidden_size": 16})()
    for key, parameter in port.model.gru.named_parameters():
        cell.register_parameter(key, parameter)
    port.model.gru = cell.eval()


@CASES.add("gru")
def reset_before_projection(port: Port) -> str:
    """A handwritten GRU follows Keras's `reset_after=False`."""
    _unroll_gru(port, is_reset_first=True)
    return match_modules("gru")


@CASES.add("grid-detector", "stage1")
@CASES.add("mobilenet", "features.6.block.0")
def fold_without_square_root(port: Port, name: str) -> str:
    port.get_module(name)[1].running_var.square_()
    fold_batch_norms(port.model)
    return match_modules(rf"{name}\.[01]")


@CASES.add("t5", r".*\.(q|v)", r".*block\.1.*\.v")
@CASES.add("detr", r".*encoder_attn\.[qv]_proj", r".*encoder_attn\.v_proj")
def merge_adapter_transposed(port: Port, adapted: str, faulty: str) -> str:
    """`fan_in_fan_out` is set for a layer that stores (output, input)."""
    updates = merge_adapters(port, adapted)
    for name, layer in port.find_modules(faulty).items():
        layer.weight += updates[name].T - updates[name]
    return match_modules(faulty)


@CASES.add("vit", "blocks.1.attn")
def normalize_manual_attention_over_queries(port: Port, name: str) -> str:
    def forward(self: Any, x: Tensor, **_: Any) -> Tensor:
        query, key, value = self.qkv(x).unflatten(2, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        weights = (query @ key.mT * self.scale).softmax(-2)
        return self.proj((weights @ value).transpose(1, 2).flatten(2))

    port.replace_forward(name, forward)
    return match_operations(name, *ATTENTION_OPERATIONS)


@CASES.add("vit")
def omit_class_token_across_libraries(port: Port) -> str:
    port.model = TransformersVit(port.reference)
    port.model.network.vit.embeddings.cls_token.zero_()
    return match_modules(r"network\.vit\.embeddings\.cls_token")


# Several faults


@CASES.add("swin")
def combine_mask_and_key_faults(port: Port) -> list[str]:
    keys = "layers.1.blocks.1.norm1", "layers.1.blocks.1.norm2"
    return [omit_window_mask(port), swap_checkpoint_keys(port, *keys)]


@CASES.add("grid-detector")
def combine_faults_after_folding(port: Port) -> list[str]:
    return [
        fold_without_square_root(port, "stem"),
        change_interpolation(port),
        change_dilation(port, "classes"),
    ]


@CASES.add("bert")
def combine_large_and_small_faults(port: Port) -> list[str]:
    return [
        offset_position_table(port, "bert.embeddings.position_embeddings"),
        use_unbiased_variance(port, r"bert\.encoder\.layer\.2\.output\.LayerNorm"),
    ]


@CASES.add("unet")
def change_dilation_in_float16(port: Port) -> str:
    port.model.half()
    return change_dilation(port, "decode2.conv")


# Healthy copies

for _architecture in ("unet", "bert", "gru", "detr", "convnext", "deit-tiny"):
    CASES.add(_architecture, torch.float16)(development.cast_correctly)
for _architecture in ("mobilenet", "vit", "gpt2", "t5", "speech", "grid-detector"):
    CASES.add(_architecture, torch.bfloat16)(development.cast_correctly)
for _architecture in ("unet", "resnet18"):
    CASES.add(_architecture)(development.use_channels_last)
for _architecture in ("grid-detector", "resnet18"):
    CASES.add(_architecture)(development.fold_correctly)
CASES.add("unet")(development.compile_model)
CASES.add("t5", r".*\.(q|v)")(development.merge_correctly)


@CASES.add("resnet")
def fold_and_cast_correctly(port: Port) -> list[str]:
    fold_batch_norms(port.model)
    port.model.to(torch.bfloat16, memory_format=torch.channels_last)
    return []


@CASES.add("gru")
def unroll_correctly(port: Port) -> list[str]:
    _unroll_gru(port, is_reset_first=False)
    return []


@CASES.add("llama")
def use_eager_attention(port: Port) -> list[str]:
    port.model.set_attn_implementation("eager")
    return []


@CASES.add("resnet")
def remove_channels_correctly(port: Port) -> list[str]:
    remove_channels(port, "layer3.0")
    return []
