"""Backbones from timm."""

import json
from functools import cache, partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cpns.configs.errors import UserError, is_out_of_memory

_FEATURE_MAP: dict[str, Any] = {"features_only": True, "out_indices": (-1,)}
_POOLED: dict[str, Any] = {"num_classes": 0}
# The entries of timm's `pretrained_cfg` that shape a model. The others say where its weights come from.
_SHAPING_KEYS = ("input_size", "fixed_input_size", "num_classes")


class _Build(NamedTuple):
    options: dict[str, Any]  # of `timm.create_model`
    width: int
    channels_last: bool
    unused: list[str]  # the parameters that the features do not depend on, such as those of timm's own head


class TimmBackbone(nn.Module):
    """A timm model up to its last feature map, [B, width, h, w]. One that has no map gives 1 × 1.

    With `native_pooling` it gives timm's pooled features as 1 × 1, such as a ViT's class token. That is for
    frozen models, which cannot adapt to our mean pooling. With the `architecture` that `describe` gave, and
    no `fetch_weights`, the folder or the repository that `name` points to is not needed.
    """

    def __init__(
        self,
        name: str,
        image_size: int,
        fetch_weights: bool,
        native_pooling: bool = False,
        architecture: str | None = None,
    ) -> None:
        super().__init__()
        options, self.width, self._channels_last, self._unused = _working_build(
            name, architecture, image_size, native_pooling
        )
        try:
            if fetch_weights:
                self.model = _timm(name).create_model(name, True, **options)
            else:
                self.model = _untrained(name, architecture, **options)
        except Exception as error:  # any of the ways in which a download fails
            raise _unavailable(name, error) from error
        unstride_narrow_convolutions(self.model)

    def forward(self, images: Tensor) -> Tensor:
        features = self.model(images)
        feature_map = features[:, :, None, None] if isinstance(features, Tensor) else features[0]
        # DDP waits for every gradient, and a checkpoint names every weight.
        if self.training and self._unused:
            nothing = 0 * sum(self.model.get_parameter(name).sum() for name in self._unused)
            feature_map = feature_map + nothing
        return feature_map.permute(0, 3, 1, 2) if self._channels_last else feature_map


def unstride_narrow_convolutions(model: nn.Module) -> None:
    """Replace the stride of narrow 1 × 1 convolutions by slicing the input, which is the same function.

    The gradient of a strided 1 × 1 convolution of RGB, as in RepVGG, crashes oneDNN in channels-last.
    """
    for conv in (module for module in model.modules() if type(module) is nn.Conv2d):
        is_pointwise = (conv.kernel_size, conv.padding) == ((1, 1), (0, 0))
        if is_pointwise and conv.stride != (1, 1) and conv.in_channels % 8:
            conv.register_forward_pre_hook(partial(_skip_pixels, conv.stride[0], conv.stride[1]))
            conv.stride = (1, 1)


def _skip_pixels(down: int, across: int, _conv: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0][:, :, ::down, ::across]


def normalisation(name: str) -> dict[str, list[float]]:
    """Return the `mean` and the `std` that the model's weights were trained with."""
    return {key: list(_pretraining(name, None)[key]) for key in ("mean", "std")}


def describe(name: str) -> str | None:
    """Return as JSON the architecture of a `local-dir:` or `hf-hub:` model, and None for timm's own."""
    source, _, place = name.partition(":")
    if not place:
        return None
    pretraining = _pretraining(name, None)
    if source.lower() == "local-dir":
        arguments = json.loads(Path(place, "config.json").read_bytes()).get("model_args")
    else:
        _, _, arguments = _timm(name).models.load_model_config_from_hf(place)
    shaping = {key: pretraining[key] for key in _SHAPING_KEYS if key in pretraining}
    return json.dumps({"name": pretraining["architecture"], "arguments": arguments or {}, **shaping})


def _untrained(name: str, architecture: str | None, **options: Any) -> Any:
    if architecture is None:
        return _timm(name).create_model(name, False, **options)
    # A stored description may be a stranger's. Unlike `create_model`, an entry point of timm's registry
    # takes no argument that makes it read a file.
    stored = json.loads(architecture)
    build = _timm(name).models.model_entrypoint(stored["name"])
    shaping = {key: stored[key] for key in _SHAPING_KEYS if key in stored}
    return build(pretrained=False, pretrained_cfg=shaping, **(stored["arguments"] | options))


@cache
def _pretraining(name: str, architecture: str | None) -> dict[str, Any]:
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            return _untrained(name, architecture).pretrained_cfg
    except Exception as error:  # an unknown name, or a model's description that cannot be downloaded
        raise _unavailable(name, error) from error


@cache
def _working_build(name: str, architecture: str | None, size: int, native_pooling: bool) -> _Build:
    """Find the options with which timm builds this model for this size, by trying each in turn.

    timm does not say which families have a feature map, or must be told the size. The order of the trials
    decides the names and shapes of the stored weights, and must stay.
    """
    usual_size = _pretraining(name, architecture)["input_size"][-1]
    outputs = [_POOLED] if native_pooling else [_FEATURE_MAP, _POOLED]
    for output, sized in product(outputs, [{}, {"img_size": size}]):
        try:
            with (
                torch.inference_mode(False),
                torch.random.fork_rng(devices=[]),
                torch.device("cpu"),
                torch.enable_grad(),
            ):
                model = _untrained(name, architecture, **output, **sized)
                features = model.eval()(torch.zeros(1, 3, size, size))
                unused = _unused_parameters(model, features if output is _POOLED else features[0])
            if output is _POOLED:
                _, width = features.shape
                return _Build(output | sized, width, False, unused)
            (feature_map,), (width,) = features, model.feature_info.channels()
            _, first, _, last = feature_map.shape
            if width in (first, last):
                is_last = first != width or getattr(model, "output_fmt", None) == "NHWC"
                return _Build(output | sized, width, is_last, unused)
        except Exception as error:  # timm's families refuse an option or a size in many ways
            if is_out_of_memory(error):
                raise UserError(
                    f"Out of memory: timm/{name} needs more than there is for one image of {size} pixels. "
                    "Lower data.image_size, or choose a smaller model.backbone."
                ) from error
    raise UserError(f"timm/{name} does not take images of {size} pixels. Try data.image_size={usual_size}.")


def _unused_parameters(model: nn.Module, features: Tensor) -> list[str]:
    """Return the parameters that `features` do not depend on, by walking the autograd graph."""
    waiting, seen = [features.grad_fn], set()
    while waiting:
        if (node := waiting.pop()) and node not in seen:
            seen.add(node)
            waiting += (following for following, _ in node.next_functions)
    used = {id(getattr(node, "variable", None)) for node in seen}
    return [name for name, parameter in model.named_parameters() if id(parameter) not in used]


def _timm(name: str) -> Any:
    try:
        import timm
    except ModuleNotFoundError as error:
        raise UserError(f"model.backbone=timm/{name} needs timm: pip install timm") from error
    return timm


def _unavailable(name: str, error: Exception) -> UserError:
    reason = str(error).strip().partition("\n")[0]
    if isinstance(error, UserError):
        return error
    if is_out_of_memory(error):
        return UserError(f"Out of memory for the weights of timm/{name}. Choose a smaller model.backbone.")
    return UserError(f"Cannot get the backbone timm/{name}: {reason}")
