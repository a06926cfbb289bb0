"""Sums of a stage's loss terms, kept on the device and read only now and then."""

import torch
from torch import Tensor

from cpns.configs.errors import UserError
from cpns.engine.runtime.ranks import Ranks


class DivergedError(UserError):
    """The loss or the weights are no longer finite."""

    def __init__(self, what: str) -> None:
        super().__init__(
            f"{what}. The last checkpoint is intact. Start again with train.clip_norm=5 or "
            "a lower learning rate (train.first.lr, train.later.lr)."
        )


class Meter:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._names: list[str] = []
        self.terms: list[str] = []

    def add(self, terms: dict[str, Tensor], diagnostics: dict[str, Tensor]) -> None:
        values = torch.stack([value.detach().float() for value in (*terms.values(), *diagnostics.values())])
        if not self._names:
            self._names, self.terms = [*terms, *diagnostics], list(terms)
            self._sums, self._finite_steps = torch.zeros_like(values), torch.zeros_like(values)
        self._sums += values
        # One bad term spoils the weights and with them every other term, so find the first.
        self._finite_steps += self._sums.isfinite()

    def tensors(self) -> list[tuple[str, Tensor]]:
        return [("losses", self._sums), ("finite steps", self._finite_steps)]

    def read(self, steps: int, where: str) -> dict[str, float]:
        """Return the global means over the `steps` since the last reading, or raise on all ranks."""
        means = (self._ranks.sum_(self._sums.clone()) / (steps * self._ranks.world_size)).cpu()
        if not means[: len(self.terms)].isfinite().all():
            lasted = self._ranks.min_(self._finite_steps[: len(self.terms)].clone()).tolist()
            first = [name for name, count in zip(self.terms, lasted, strict=True) if count == min(lasted)]
            raise DivergedError(
                f"The loss is not finite in {where}, starting with the term {', '.join(first)}"
            )
        self._sums.zero_()
        self._finite_steps.zero_()
        return dict(zip(self._names, means.tolist(), strict=True))
