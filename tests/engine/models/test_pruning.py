import pytest
import torch

from cpns.configs.compose import load_config
from cpns.engine import load
from cpns.engine.models.backbones import ConvNorm, build_extractor
from cpns.engine.models.pruning import Masked, add_masks, compact
from support import checkpoint_of, results_of, train


def test_the_filters_nearest_the_geometric_median_go():
    layer = ConvNorm(1, 5, 1)
    layer.conv.weight.data = torch.tensor([0.0, 10, 4, 3, -6]).view(5, 1, 1, 1)
    # Summed distances: 23, 39, 21, 20, 41. Pruning by magnitude would take the first.
    assert Masked(layer, 0.4).mask.tolist() == [1, 1, 0, 0, 1]


@pytest.mark.parametrize("backbone", ["resnet18", "resnet32", "convnet"])
def test_a_compacted_extractor_gives_the_outputs_of_its_masked_form(backbone):
    torch.manual_seed(0)
    full = build_extractor(
        load_config(["+exp=cifar100_tagfex_p", f"model.backbone={backbone}"]).model
    ).double()
    for tensor in full.state_dict().values():
        if tensor.ndim == 1:
            tensor += 0.3 * torch.rand_like(tensor)
    images = torch.randn(3, 3, 16, 16, dtype=torch.float64)
    unpruned = full.eval()(images)
    masked = add_masks(full, 0.83).eval()
    torch.testing.assert_close(compact(masked)(images), masked(images))
    assert masked(images).shape == unpruned.shape
    assert not torch.allclose(masked(images), unpruned, rtol=0.1)


@pytest.mark.parametrize(("dataset", "millions"), [("cifar100", 2.1), ("imagenet100", 2.6)])
def test_a_pruned_resnet_has_the_parameters_that_the_paper_implies(dataset, millions):
    config = load_config([f"+exp={dataset}_tagfex_p"])
    pruned = compact(add_masks(build_extractor(config.model), config.method.prune_rate))
    assert sum(p.numel() for p in pruned.parameters()) / 1e6 == pytest.approx(millions, abs=0.05)


def test_a_run_keeps_thin_extractors_and_one_of_full_width(tmp_path):
    train(tmp_path, "method=tagfex_p", "method.prune_rate=0.5")
    assert [extractor.layers[0].conv.weight.shape[0] for extractor in load(tmp_path).extractors] == [4, 4, 4]
    assert checkpoint_of(tmp_path)["model"]["host.masked.layers.0.full.conv.weight"].shape[0] == 8
    assert results_of(tmp_path)["reconstructed"] == ["tagfex_p"]
