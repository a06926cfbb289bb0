"""The features that a closed-form run stores of each image, in place of the picture."""

import torch
from torch import Tensor

from cpns.engine.methods.base import Labelled, Method
from cpns.engine.storage.checkpoint import StoredFeatures

_COLUMNS = ("values", "labels", "digests", "held_out")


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
        """Return one split, sorted by class and digest, so that the order of learning leaves no trace."""
        state = self.state()
        rows = (state["held_out"] == held_out).nonzero()[:, 0]
        rows = rows[state["digests"][rows].argsort(stable=True)]
        rows = rows[state["labels"][rows].argsort(stable=True)]
        return Labelled(state["values"][rows].to(device), state["labels"][rows].to(device))

    @torch.no_grad()
    def held_out_logits(self, method: Method, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
        """Return the method's logits for the held-out images, and their labels."""
        features, labels = self.split(held_out=True, device=device)
        # In parts, since a random projection makes a row 25 times as wide.
        return torch.cat(list(map(method.classifier().read, features.split(4096)))), labels

    def of_classes(self, labels: list[int]) -> "FeatureStore":
        """Return a store of only these classes, numbered from 0. `labels` must be sorted."""
        state, wanted = self.state(), torch.tensor(labels)
        rows = torch.isin(state["labels"], wanted)
        return FeatureStore(
            StoredFeatures(
                values=state["values"][rows],
                labels=torch.searchsorted(wanted, state["labels"][rows]),
                digests=state["digests"][rows],
                held_out=state["held_out"][rows],
                inherited=0,
            )
        )
