"""Small transformers with random weights, and inputs for them."""

import timm
import torch
from torch import nn

from dnnfl_fast.trees import TensorTree

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 30}


def create_from_config(class_name, **config):
    import transformers

    model_class = getattr(transformers, class_name)
    return model_class(model_class.config_class(**config))


def create_gpt2(**config):
    return create_from_config(
        "GPT2LMHeadModel", n_positions=40, bos_token_id=0, eos_token_id=0, **SIZES, **config
    )


def create_detr():
    import transformers

    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"]
    )
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    return create_from_config(
        "DetrForObjectDetection",
        backbone_config=backbone,
        d_model=16,
        num_queries=3,
        **{f"{part}_{key}": size for part in ("encoder", "decoder") for key, size in sizes.items()},
    )


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(30, 16)
        self.transformer = nn.Transformer(16, 2, 1, 1, 8, batch_first=True)

    def forward(self, input_ids, attention_mask):
        source = self.embedding(input_ids)
        return self.transformer(source, source[:, :3], src_key_padding_mask=attention_mask == 0)


def create_tokens(length=7):
    """The first two rows, which are traced, have no padding; the others do."""
    mask = (torch.arange(length) < torch.tensor([[length], [length], [3], [5], [4]])).long()
    return {"input_ids": torch.randint(1, 30, (5, length)), "attention_mask": mask}


def create_images():
    return torch.randn(5, 3, 16, 16)


def create_padded_images():
    mask = (torch.arange(16) < torch.tensor([[16], [16], [8], [12], [4]])).long()
    return {"pixel_values": create_images(), "pixel_mask": mask[:, None].repeat(1, 16, 1)}


MODELS = {
    "gpt2": (create_gpt2, lambda: create_tokens(33)),
    "gpt2_without_mask": (create_gpt2, lambda: create_tokens()["input_ids"]),
    "gpt2_eager": (lambda: create_gpt2(attn_implementation="eager"), create_tokens),
    "bert": (
        lambda: create_from_config("BertForMaskedLM", intermediate_size=8, **SIZES),
        create_tokens,
    ),
    "llama": (
        lambda: create_from_config("LlamaForCausalLM", intermediate_size=8, **SIZES),
        create_tokens,
    ),
    "vit": (
        lambda: timm.models.VisionTransformer(
            16, 8, num_classes=3, embed_dim=16, depth=1, num_heads=2, init_values=0.5
        ),
        create_images,
    ),
    "detr": (create_detr, create_padded_images),
    "detr_without_mask": (create_detr, create_images),
    "translator": (Translator, create_tokens),
}


def create_model_and_inputs(name):
    model, inputs = (create() for create in MODELS[name])
    return model.eval(), TensorTree(inputs) if isinstance(inputs, dict) else inputs
