"""What a run on a frozen backbone keeps of each image, in place of the picture."""

from typing import TypedDict

import torch
from torch import Tensor

from cpns.engine.methods.base import Labelled

_COLUMNS = ("values", "labels", "digests", "held_out")


class StoredFeatures(TypedDict):
    """A row for each image, in the order in which they were read. No row ever changes."""

    values: Tensor  # [n, width], fp32
    labels: Tensor  # [n]
    digests: Tensor  # [n], of the files' contents
    held_out: Tensor  # [n], bool
    inherited: int  # the first so many come from the run that `cpns add` began this one from


class FeatureStore:
    def __init__(self, stored: StoredFeatures | None = None) -> None:
        nothing = torch.empty(0, dtype=torch.int64)
        self._state = stored or StoredFeatures(
            values=nothing.float(), labels=nothing, digests=nothing, held_out=nothing.bool(), inherited=0
        )
        self._appended: list[tuple[Tensor, ...]] = []

    def append(self, values: Tensor, labels: Tensor, digests: Tensor, held_out: Tensor) -> None:
        self._appended.append((values.float().cpu(), labels, digests, held_out))

    def state(self) -> StoredFeatures:
        if self._appended:
            columns = zip(_COLUMNS, zip(*self._appended, strict=True), strict=True)
            joined = {name: torch.cat([self._state[name], *parts]) for name, parts in columns}  # type: ignore[literal-required]
            self._state, self._appended = self._state | joined, []  # type: ignore[assignment]
        return self._state

    def split(self, held_out: bool, device: torch.device | str = "cpu") -> Labelled:
        """By class, and inside a class by digest, so that the order of learning leaves no trace."""
        state = self.state()
        rows = (state["held_out"] == held_out).nonzero()[:, 0]
        rows = rows[state["digests"][rows].argsort(stable=True)]
        rows = rows[state["labels"][rows].argsort(stable=True)]
        return Labelled(state["values"][rows].to(device), state["labels"][rows].to(device))

    def of_classes(self, labels: list[int]) -> "FeatureStore":
        """Those of the given classes, which rise and are numbered anew."""
        state, kept = self.state(), torch.tensor(labels)
        rows = torch.isin(state["labels"], kept)
        return FeatureStore(
            StoredFeatures(
                values=state["values"][rows],
                labels=torch.searchsorted(kept, state["labels"][rows]),
                digests=state["digests"][rows],
                held_out=state["held_out"][rows],
                inherited=0,
            )
        )
