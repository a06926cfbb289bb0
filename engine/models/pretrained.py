"""Backbones from timm."""

from typing import Any

from torch import Tensor, nn

from cpns.configs.errors import UserError


class TimmBackbone(nn.Module):
    """A timm model up to its last feature map, [B, width, h, w]."""

    def __init__(self, name: str, fetch_weights: bool) -> None:
        super().__init__()
        try:
            import timm
        except ModuleNotFoundError as error:
            raise UserError(f"model.backbone=timm/{name} needs timm: pip install timm") from error
        try:
            model: Any = timm.create_model(name, fetch_weights, features_only=True, out_indices=(-1,))
        except Exception as error:  # an unknown name, or any of the ways in which a download fails
            reason = str(error).strip().partition("\n")[0]
            raise UserError(f"Cannot get the backbone timm/{name}: {reason}") from error
        self.model, (self.width,) = model, model.feature_info.channels()

    def forward(self, images: Tensor) -> Tensor:
        (feature_map,) = self.model(images)
        return feature_map.permute(0, 3, 1, 2) if self.model.output_fmt == "NHWC" else feature_map
