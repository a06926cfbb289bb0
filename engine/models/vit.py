"""A frozen ViT from timm, whose pass takes adapters and prompts.

Shapes: B images, N tokens, d the tokens' width, H attention heads.
"""

import math
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpns.configs.errors import UserError
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.pretrained import TimmBackbone

_EXAMPLE = "model.backbone=timm/vit_base_patch16_224.augreg_in21k"


class FrozenViT(nn.Module):
    """A timm ViT that never learns, and that any number of extractors can share.

    Its weights are buffers. So an extractor that holds it can stand in a `Group`, and only the extractor's
    own parameters get gradients and updates. It stays in eval mode.
    """

    buffers_are_weights = True  # for `Classifier.size`

    def __init__(self, extractor: Extractor) -> None:
        """Take over the model of `recipe.new_extractor(native_pooling=True)`."""
        super().__init__()
        self.model: Any = _checked_model(extractor)
        self.width, self.depth = extractor.width, len(self.model.blocks)
        # The leading tokens that the model's pooling reads, or None if it reads the patches.
        self._pooled_tokens = None
        if self.model.global_pool == "token":
            self._pooled_tokens = 2 if hasattr(self.model, "dist_token") else 1
        for module in self.model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                delattr(module, name)
                module.register_buffer(name, parameter.detach())
        self.eval()

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Copy the modules and share the weights. Moving or casting the copy leaves the original as it is."""
        memo |= {id(weight): weight for weight in self.buffers()}
        copy = memo[id(self)] = object.__new__(type(self))
        vars(copy).update(deepcopy(vars(self), memo))
        return copy

    def class_position(self) -> Tensor:
        """Return the class token's position embedding [d], or zeros if it has none."""
        model = self.model
        if model.pos_embed is None or model.cls_token is None or model.no_embed_class:
            return torch.zeros(self.width)
        return model.pos_embed[0, 0]

    def embed(self, images: Tensor) -> Tensor:
        """Return the tokens [B, N, d] that the first block reads."""
        tokens = self.model._pos_embed(self.model.patch_embed(images))
        # Models with rotary positions return those too.
        return self.model.norm_pre(tokens[0] if isinstance(tokens, tuple) else tokens)

    def first_block(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the tokens after the first block's attention, and after its MLP."""
        block = self.model.blocks[0]
        attended = tokens + _attention(block, tokens, self._rotations(tokens)[0])
        return attended, attended + _mlp(block, attended)

    def forward(
        self,
        tokens: Tensor,
        *,
        start: int = 0,
        adapters: Sequence[nn.Module] = (),
        prefixes: Sequence[Tensor] = (),
        prompts: Tensor | None = None,
    ) -> Tensor:
        """Run the blocks from `start` on, and return the features [B, d], pooled as in pretraining.

        `adapters` has a module for each block, which runs beside its MLP. `prefixes` has further keys and
        values [B, 2, n, d] for the attention of the first so many blocks. `prompts` [B, n, d] are further
        tokens, and with them the features are the mean of their outputs.
        """
        model, rotations, pooled = self.model, self._rotations(tokens), self._pooled_tokens
        if prompts is not None:
            tokens, pooled = torch.cat([prompts.to(tokens.dtype), tokens], dim=1), prompts.shape[1]
        for index in range(start, self.depth):
            block, prefix = model.blocks[index], prefixes[index] if index < len(prefixes) else None
            # Nothing reads the last block's other outputs, which are five sixths of its work.
            kept = pooled if index == self.depth - 1 else None
            attended = tokens[:, :kept] + _attention(block, tokens, rotations[index], prefix, kept)
            tokens = attended + _mlp(block, attended)
            if adapters:
                tokens = tokens + adapters[index](attended)
        tokens = model.norm(tokens)
        return model.forward_head(tokens) if prompts is None else model.fc_norm(tokens.mean(1))

    def _rotations(self, tokens: Tensor) -> Sequence[Tensor | None]:
        """Return each block's rotary position embedding of the patches, as in DINOv3 and EVA-02."""
        model = self.model
        if getattr(model, "rope", None) is None:
            return [None] * self.depth
        side = math.isqrt(tokens.shape[1] - model.num_prefix_tokens)
        is_cached = not model.dynamic_img_size and hasattr(model.rope, "feat_shape")
        rotations = model.rope.get_embed(None if is_cached else (side, side))
        return rotations if getattr(model, "rope_mixed", False) else [rotations] * self.depth


def frozen_weights(module: nn.Module) -> set[Tensor]:
    """Return the buffers of `module` that are a frozen ViT's weights."""
    return {weight for each in module.modules() if isinstance(each, FrozenViT) for weight in each.buffers()}


def _attention(
    block: Any, tokens: Tensor, rotation: Tensor | None, prefix: Tensor | None = None, kept: int | None = None
) -> Tensor:
    """Return what a block's attention adds to the tokens, or to the first `kept` of them."""
    attention = block.attn

    def heads(x: Tensor) -> Tensor:
        return x.unflatten(2, (attention.num_heads, -1)).transpose(1, 2)  # [B, H, N, d / H]

    queries, keys, values = map(heads, _project(attention, block.norm1(tokens), kept))
    queries, keys = attention.q_norm(queries), attention.k_norm(keys)
    if rotation is not None:
        keys = _rotate(attention, keys, rotation)
        queries = queries if kept else _rotate(attention, queries, rotation)  # no kept token is a patch
    if prefix is not None:
        keys = torch.cat([heads(prefix[:, 0]).to(keys.dtype), keys], dim=2)
        values = torch.cat([heads(prefix[:, 1]).to(values.dtype), values], dim=2)
    mixed = F.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
    return _layer_scale(block, 1, attention.proj(attention.norm(mixed)))


def _project(attention: Any, tokens: Tensor, kept: int | None) -> Sequence[Tensor]:
    """Return the queries of the first `kept` tokens, and the keys and values of all."""
    if attention.qkv is None:
        return attention.q_proj(tokens[:, :kept]), attention.k_proj(tokens), attention.v_proj(tokens)
    weight, bias = attention.qkv.weight, attention.qkv.bias
    if getattr(attention, "q_bias", None) is not None:
        bias = torch.cat([attention.q_bias, attention.k_bias, attention.v_bias])
    if not kept:
        return F.linear(tokens, weight, bias).chunk(3, dim=2)
    third = len(weight) // 3
    query_bias, other_bias = (None, None) if bias is None else (bias[:third], bias[third:])
    queries = F.linear(tokens[:, :kept], weight[:third], query_bias)
    return queries, *F.linear(tokens, weight[third:], other_bias).chunk(2, dim=2)


def _rotate(attention: Any, heads: Tensor, rotation: Tensor) -> Tensor:
    """Apply a rotary position embedding to the patches, which are the last tokens."""
    from timm.layers import apply_rot_embed_cat

    patches = rotation.shape[-2]
    rotated = apply_rot_embed_cat(heads[:, :, -patches:], rotation, half=attention.rotate_half)
    return torch.cat([heads[:, :, :-patches], rotated.to(heads.dtype)], dim=2)


def _mlp(block: Any, tokens: Tensor) -> Tensor:
    return _layer_scale(block, 2, block.mlp(block.norm2(tokens)))


def _layer_scale(block: Any, number: int, branch: Tensor) -> Tensor:
    if hasattr(block, "ls1"):
        return getattr(block, f"ls{number}")(branch)
    gamma = getattr(block, f"gamma_{number}")
    return branch if gamma is None else gamma * branch


def _checked_model(extractor: Extractor) -> Any:
    """Return the extractor's timm model, or raise a UserError if `FrozenViT` cannot compute its pass."""
    backbone = extractor.layers[0]
    if not isinstance(backbone, TimmBackbone):
        raise UserError(f"This method needs a ViT from timm, such as {_EXAMPLE}.")
    from timm.layers import Attention, AttentionRope, freeze_batch_norm_2d
    from timm.models.eva import Eva, EvaAttention, EvaBlock
    from timm.models.vision_transformer import Block, VisionTransformer

    def is_standard(block: Any) -> bool:
        return (
            type(block) in (Block, EvaBlock)
            and type(block.attn) in (Attention, AttentionRope, EvaAttention)
            and getattr(block.attn, "gate", None) is None
            and getattr(block.attn, "num_kv_groups", 1) == 1
        )

    model = backbone.model
    if not (isinstance(model, VisionTransformer | Eva) and all(map(is_standard, model.blocks))):
        raise UserError(
            f"This method needs a ViT whose blocks are plain attention and then an MLP, such as {_EXAMPLE}. "
            f"timm/{model.pretrained_cfg['architecture']} is not one."
        )
    # A hybrid's stem may have BatchNorm, whose statistics the engine would measure anew after a short stage.
    return freeze_batch_norm_2d(model)
