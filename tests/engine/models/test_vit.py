"""The frozen ViT's pass with adapters and prompts, against timm's own pass with hooks."""

from copy import deepcopy

import pytest
import torch
from torch.nn import functional as F

from cpns.configs.errors import UserError
from cpns.configs.schema import ModelSettings
from cpns.engine.models.adapters import AdapterTrunk
from cpns.engine.models.backbones import build_extractor, pool
from cpns.engine.models.frozen import FrozenStack
from cpns.engine.models.heads import Classifier
from cpns.engine.models.vit import FrozenViT, frozen_weights
from cpns.engine.training.flop_counter import count_flops

timm = pytest.importorskip("timm")

WIDTH, DEPTH = 16, 3
FAMILIES = {
    "plain": ("vit_tiny_patch16_224", 32, {}),
    "registers and LayerScale": ("vit_small_patch14_reg4_dinov2", 42, {}),
    "no position for the class token": ("deit3_small_patch16_224", 48, {}),
    "distilled": ("deit_tiny_distilled_patch16_224", 32, {}),
    "norms before the blocks and of the keys": ("vit_base_patch32_clip_224", 64, {"qk_norm": True}),
    "no class token, and no bias": ("test_vit2", 32, {"qkv_bias": False}),
    "pooled by attention": ("vit_base_patch16_siglip_224", 32, {}),
    "DINOv3": ("vit_small_patch16_dinov3_qkvb", 48, {"global_pool": "token"}),
    "EVA-02": ("eva02_base_patch14_224", 28, {}),
    "rotations that differ by block": ("vit_small_patch16_rope_mixed_224", 32, {}),
}
families = pytest.mark.parametrize("family", FAMILIES)


def extractor_of(backbone, **settings):
    return build_extractor(ModelSettings(backbone, stem="small", **settings), 32, native_pooling=True)


def small_vit(family="plain", **changes):
    """A frozen ViT with random weights in float64, a copy of timm's model, and images."""
    name, size, options = FAMILIES[family]
    torch.manual_seed(0)
    options = {"embed_dim": WIDTH, "depth": DEPTH, "num_heads": 2, "img_size": size} | options | changes
    model = randomised(timm.create_model(name, num_classes=0, **options)).eval()
    extractor = extractor_of("timm/test_vit")
    extractor.layers[0].model, extractor.width = deepcopy(model), WIDTH
    return FrozenViT(extractor), model, torch.randn(2, 3, size, size, dtype=torch.float64)


@torch.no_grad()
def randomised(module):
    for parameter in module.double().parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    return module


@families
def test_adapters_run_beside_the_mlp_of_every_block(family):
    vit, model, images = small_vit(family)
    trunk = AdapterTrunk(vit)
    extractor = trunk.with_adapters(4, 0.5).double().eval()
    for untouched in (trunk.plain(), extractor):
        torch.testing.assert_close(pool(untouched(images)), model(images))

    attended = []
    for block, adapter in zip(model.blocks, randomised(extractor).top.adapters, strict=True):
        block.norm2.register_forward_pre_hook(lambda _, inputs: attended.append(inputs[0]))
        block.register_forward_hook(
            lambda _, __, output, a=adapter: output + 0.1 * a.up(a.down(attended.pop()).relu())
        )
    found, expected, trained = pool(extractor(images)), model(images), list(extractor.parameters())
    torch.testing.assert_close(found, expected)
    assert len(trained) == 4 * DEPTH
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sin().sum(), trained) for each in (found, expected))
    )


@families
def test_prompts_are_further_tokens_whose_outputs_are_averaged(family):
    vit, model, images = small_vit(family)
    prompts = torch.randn(2, 3, WIDTH, dtype=torch.float64)
    model.blocks[0].register_forward_pre_hook(lambda _, inputs: torch.cat([prompts, inputs[0]], dim=1))
    for block in model.blocks:  # which keeps them from being rotated
        block.attn.num_prefix_tokens = model.num_prefix_tokens + 3
    expected = model.fc_norm(model.forward_features(images)[:, :3].mean(1))
    torch.testing.assert_close(vit(vit.embed(images), prompts=prompts), expected)


@families
@pytest.mark.parametrize("blocks", [1, DEPTH])
def test_prefixes_are_further_keys_and_values(family, blocks, monkeypatch):
    vit, model, images = small_vit(family)
    prefixes = list(torch.randn(blocks, 2, 2, 3, WIDTH, dtype=torch.float64))
    found, attend = vit(vit.embed(images), prefixes=prefixes), F.scaled_dot_product_attention

    def with_prefix(queries, keys, values, **options):
        if prefixes:
            more = prefixes.pop(0).view(2, 2, 3, 2, WIDTH // 2).permute(1, 0, 3, 2, 4)
            keys, values = torch.cat([keys, more[0]], dim=2), torch.cat([values, more[1]], dim=2)
        return attend(queries, keys, values, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", with_prefix)
    torch.testing.assert_close(found, model(images))
    assert not prefixes


def test_extractors_share_the_first_block_and_skip_the_last_blocks_patches():
    vit, model, images = small_vit()
    trunk, tokens = AdapterTrunk(vit), model._pos_embed(model.patch_embed(images))
    embedding, block = count_flops(lambda: vit.embed(images)), count_flops(lambda: model.blocks[0](tokens))
    keys_and_values = 2 * tokens.numel() * 2 * WIDTH
    last = keys_and_values + (block - keys_and_values) // tokens.shape[1]
    three = Classifier([trunk.plain() for _ in range(3)], torch.nn.Identity())
    assert count_flops(lambda: three(images)) == embedding + block + 3 * (block + last)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_frozen_copies_hold_the_vit_once_and_leave_the_original_as_it_is(dtype):
    vit, model, images = small_vit()
    trunk = AdapterTrunk(vit)
    extractors = [randomised(trunk.with_adapters(4, 0)) for _ in range(2)]
    extractors.append(trunk.copy(extractors[0]))
    stack = FrozenStack(extractors, dtype=dtype, memory_format=torch.contiguous_format, fold=True)
    held, original = (
        {weight.data_ptr() for weight in frozen_weights(each)}
        for each in (torch.nn.ModuleList(stack._copies), vit)
    )
    assert len(held) == len(original) and (held == original) == (dtype == torch.float64)
    for found, extractor in zip(stack(images), extractors, strict=True):
        torch.testing.assert_close(found.double(), pool(extractor(images)), atol=0.1, rtol=0.05)
    torch.testing.assert_close(vit(vit.embed(images)), model(images))


def test_training_leaves_the_vits_dropout_off():
    vit, model, images = small_vit(pos_drop_rate=0.5, proj_drop_rate=0.5)
    torch.testing.assert_close(pool(AdapterTrunk(vit).plain().train()(images)), model(images))


@pytest.mark.parametrize("backbone", ["resnet32", "timm/test_resnet"])
def test_another_backbone_is_refused_with_one_that_works(backbone):
    with pytest.raises(UserError, match=r"needs a ViT.*model\.backbone=timm/vit_base"):
        FrozenViT(extractor_of(backbone))


def test_a_vit_whose_blocks_we_cannot_compute_is_refused():
    with pytest.raises(UserError, match="plain attention and then an MLP"):
        small_vit(block_fn=timm.models.vision_transformer.ResPostBlock)
