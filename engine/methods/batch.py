"""A training batch as a loss sees it. It hides the ranks, the compiler and the streams from methods."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cpns.engine.models.backbones import pool
from cpns.engine.models.blocks import Branch, feature_maps
from cpns.engine.runtime.ranks import Ranks
from cpns.pipelines.sampler import rank_slice


class Batch:
    """This rank's rows of a global batch: first view 1 of each image, then view 2.

    DDP averages the ranks' gradients. So a rank's term is its own sum over (the global count / ranks), and
    the average is the global mean however the rows fall. The means here all follow that rule. They select
    rows with masks, so shapes are static and the CPU never waits.
    """

    def __init__(
        self,
        images: Tensor,
        image_labels: Tensor,
        *,
        num_old: int,
        log_prior: Tensor | None,
        ranks: Ranks,
        kernels: str,
        run_trained: Callable[[Sequence[nn.Module], Tensor], list[Tensor]],
        await_fixed: Callable[[], tuple[list[Tensor], list[Tensor]]],
        frozen_in_step: Sequence[nn.Module] = (),
    ) -> None:
        """Wrap this rank's `images`. `image_labels` has one label for each image of the *global* batch.

        `frozen_in_step` is `Stage.frozen`, if those run here and `await_fixed` lacks their features.
        """
        self._frozen_in_step = frozen_in_step
        self._trunk_maps: dict[bool, dict[nn.Module, Tensor]] = {False: {}, True: {}}  # by grad mode
        self._ranks, self._run_trained, self._await_fixed = ranks, run_trained, await_fixed
        self._global_images = len(image_labels)
        self._local = rank_slice(self._global_images, ranks.rank, ranks.world_size)
        self._num_old, self._log_prior = num_old, log_prior
        self.images = images
        self.views = len(images) // (self._local.stop - self._local.start)
        self.labels = image_labels[self._local].repeat(self.views)
        self.all_labels = image_labels.repeat(self.views)
        self.kernels = kernels

    def maps(self, *extractors: nn.Module) -> list[Tensor]:
        """Run extractors, and return their last feature maps. A shared trunk runs once in a step."""
        if any(isinstance(extractor, Branch) for extractor in extractors):
            trunk_maps = self._trunk_maps[torch.is_grad_enabled()]
            return list(feature_maps(extractors, self.images, self.run, trunk_maps))
        return self._run_trained(extractors, self.images)

    def run(self, module: nn.Module, inputs: Tensor) -> Any:
        """Run a costly module, such as `InnerMaps`, on any of this rank's rows, compiled as extractors are.

        It may be trained or fixed, and may return a tensor or a list of them.
        """
        return self._run_trained([module], inputs)[0]

    def features(self, extractor: nn.Module) -> Tensor:
        return pool(self.maps(extractor)[0])

    @cached_property
    def frozen(self) -> list[Tensor]:
        """The pooled features of `Stage.frozen`. Read them late: on a GPU they are still being computed.

        They have a gradient only if they are branches of a trunk that the stage trains.
        """
        if self._frozen_in_step:
            return [pool(feature_map) for feature_map in self.maps(*self._frozen_in_step)]
        return self._await_fixed()[0]

    @property
    def teachers(self) -> list[Tensor]:
        """The pooled features of `Stage.teachers`."""
        return self._await_fixed()[1]

    @cached_property
    def is_new(self) -> Tensor:
        return self.labels >= self._num_old

    @cached_property
    def new_count(self) -> Tensor:
        """The denominator of a mean over the rows of new classes. It may be fractional, or 0."""
        return (self.all_labels >= self._num_old).sum(dtype=torch.float64) / self._ranks.world_size

    @cached_property
    def row_count(self) -> Tensor:
        """The denominator of a mean over all rows."""
        return self.new_count.new_full((), len(self.all_labels) / self._ranks.world_size)

    def mean(self, per_row: Tensor) -> Tensor:
        return per_row.sum() * (self._ranks.world_size / len(self.all_labels))

    def mean_over_new(self, per_row: Tensor) -> Tensor:
        """Return the mean over the rows of new classes, or 0 if the global batch has none."""
        return _masked_mean(per_row, self.is_new, self.new_count)

    def mean_over_old(self, per_row: Tensor) -> Tensor:
        count = (self.all_labels < self._num_old).sum(dtype=torch.float64) / self._ranks.world_size
        return _masked_mean(per_row, ~self.is_new, count)

    def classification(self, logits: Tensor) -> Tensor:
        """Return the main head's cross-entropy, with the class prior if `train.rebalance` asks for it."""
        return self.cross_entropy(self.with_prior(logits), self.labels)

    def with_prior(self, logits: Tensor) -> Tensor:
        """Return the main head's logits as `classification` scores them, for a loss of another form."""
        return logits if self._log_prior is None else logits + self._log_prior

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.mean(F.cross_entropy(logits, labels, reduction="none"))

    def all_reduce_mean(self, term: Tensor) -> Tensor:
        """Return a term's value for the global batch, without gradient, so that all ranks decide alike."""
        return self._ranks.sum_(term.detach().clone()) / self._ranks.world_size

    def gather(self, rows: Tensor) -> Tensor:
        """Return all ranks' rows [R, d] in the order of `all_labels`. A row's gradient goes to its rank."""
        if self._ranks.world_size == 1:
            return rows
        # A sum of zero-padded parts, since all_gather needs parts of one size.
        padding = (0, 0, self._local.start, self._global_images - self._local.stop)
        padded = F.pad(rows.unflatten(0, (self.views, -1)), padding)
        return self._ranks.differentiable_sum(padded).flatten(0, 1)

    @cached_property
    def positions(self) -> Tensor:
        """Where this rank's rows stand in the result of `gather`."""
        everyone = torch.arange(len(self.all_labels), device=self.labels.device)
        return everyone.view(self.views, -1)[:, self._local].flatten()


def _masked_mean(per_row: Tensor, mask: Tensor, count: Tensor) -> Tensor:
    return torch.where(mask, per_row, 0).sum() / torch.where(count > 0, count, 1).to(per_row.dtype)
