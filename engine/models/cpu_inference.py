"""Rewrites a frozen timm backbone into one that gives the same features sooner, in fp32 on a CPU.

The rewrites take no time to set up, which compiling or exporting would, so they pay even for one photo. Only
the layers in 16-bit integers, which a user must ask for, take a second or two.
"""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpns.engine.models.backbones import Extractor
from cpns.engine.models.pretrained import TimmBackbone
from cpns.kernels.int16_linear.api import Int16Linear

# Four images of 224 pixels run as fast as any more, and their activations stay in the CPU's cache.
_BATCH_PIXELS = 4 * 224**2


def is_tunable(module: nn.Module) -> bool:
    """Return whether `module` holds a timm backbone with linear layers, such as a transformer."""
    return any(type(layer) is nn.Linear for model in _timm_models(module) for layer in model.modules())


def cpu_batch_size(image_size: int) -> int:
    """Return how many images a tuned backbone should take at once."""
    return max(1, _BATCH_PIXELS // image_size**2)


def is_amd() -> bool:
    return bool(torch.cpu.get_capabilities().get("sse4a"))  # which only AMD has


def tuned_for_cpu(extractor: Extractor, int16: bool = False) -> Extractor:
    """Return a rewritten copy for inference, which shares its weights with `extractor`."""
    tuned = deepcopy(extractor, {id(weight): weight for weight in extractor.parameters()}).eval()
    for model in _timm_models(tuned):
        if _is_plain_class_token_vit(model):
            model.blocks[-1] = ClassTokenBlock(model.blocks[-1])
        _replace_linear_layers(model, int16)
    return tuned


def _timm_models(module: nn.Module) -> list[Any]:
    return [each.model for each in module.modules() if isinstance(each, TimmBackbone)]


def _replace_linear_layers(module: nn.Module, int16: bool) -> None:
    for name, child in module.named_children():
        if type(child) is not nn.Linear:
            _replace_linear_layers(child, int16)
        elif int16 and Int16Linear.fits(child):
            setattr(module, name, Int16Linear(child))
        elif is_amd():
            setattr(module, name, PointwiseLinear(child))


class PointwiseLinear(nn.Linear):
    """A linear layer, computed as a 1 × 1 convolution over its rows.

    PyTorch gives fp32 matrix products to MKL, which is slow on AMD's CPUs with AVX-512. It gives
    convolutions to oneDNN, which chooses its instructions by what the CPU has.
    """

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__(linear.in_features, linear.out_features, device="meta")
        self.weight, self.bias = linear.weight, linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        outputs, width = self.weight.shape
        # [1, width, rows, 1] in channels-last, which is the memory of [rows, width].
        column = inputs.reshape(1, -1, 1, width).permute(0, 3, 1, 2)
        # Dilation changes nothing in a 1 × 1 kernel. Without it, a process of one thread goes back to MKL.
        result = F.conv2d(column, self.weight[:, :, None, None], self.bias, dilation=2)
        return result.permute(0, 2, 3, 1).reshape(*inputs.shape[:-1], outputs)


class ClassTokenBlock(nn.Module):
    """A ViT's last block, computed for the class token alone, since nothing reads the others afterwards."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block: Any = block

    def forward(self, tokens: Tensor) -> Tensor:
        block, attention = self.block, self.block.attn
        normed, heads = block.norm1(tokens), (attention.num_heads, -1)  # [batch, tokens, width]
        query, _, value = attention.qkv(normed[:, 0]).chunk(3, dim=1)
        _, to_keys, to_values = attention.qkv.weight.unflatten(0, (3, *heads))  # [heads, head width, width]
        # With one query, the weights can meet it in place of every token. The keys' bias cancels in the
        # softmax, and a mean of values is the class token's value plus that of the mean's offset from it.
        queries = torch.einsum("bhd,hdw->bhw", query.unflatten(1, heads), to_keys)
        mean = F.scaled_dot_product_attention(queries, normed, normed, scale=attention.scale)
        attended = value + torch.einsum("bhw,hdw->bhd", mean - normed[:, :1], to_values).flatten(1)
        token = tokens[:, :1] + block.ls1(attention.proj(attended[:, None]))
        return token + block.ls2(block.mlp(block.norm2(token)))


def _is_plain_class_token_vit(model: Any) -> bool:
    """Return whether the model reads only its class token, after a block that `ClassTokenBlock` equals."""
    from timm.layers import Mlp
    from timm.models.vision_transformer import Attention, Block, VisionTransformer

    if type(model) is not VisionTransformer or model.global_pool != "token" or model.attn_pool is not None:
        return False
    last = model.blocks[-1]
    if type(last) is not Block or (type(last.attn), type(last.mlp)) != (Attention, Mlp):
        return False
    # Some ViTs also normalise queries and keys, or gate the attention's output.
    layers = last.attn.named_children()
    return {name for name, each in layers if type(each) not in (nn.Identity, nn.Dropout)} == {"qkv", "proj"}
