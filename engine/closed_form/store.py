"""The features that a closed-form run stores of each image, in place of the picture."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from cpns.engine.closed_form.leave_out import judges
from cpns.engine.methods.base import Labelled, Method
from cpns.engine.storage.checkpoint import StoredFeatures
from cpns.engine.storage.migrations import HASH_BYTES

_TENSORS = ("values", "labels", "digests", "held_out", "hashes")


class FeatureStore:
    def __init__(self, stored: StoredFeatures | None = None) -> None:
        nothing = torch.empty(0, dtype=torch.int64)
        self._state = stored or StoredFeatures(
            values=nothing.float(),
            labels=nothing,
            digests=nothing,
            held_out=nothing.bool(),
            hashes=torch.empty(0, HASH_BYTES, dtype=torch.uint8),
            paths=[],
            groups=None,
            left_out=None,
            cross_validated=False,
            aliases={},
            origin="",
        )
        self._appended: list[Mapping[str, Any]] = []

    def append(self, values: Tensor, columns: Mapping[str, Any]) -> None:
        """Add images, with the columns that `Listing.columns` gives."""
        if len(values):
            self._appended.append({**columns, "values": values.float().cpu()})

    def state(self) -> StoredFeatures:
        if self._appended:
            parts: list[Mapping[str, Any]] = [self._state, *self._appended]
            self._appended = []
            self.update(
                **{name: torch.cat([part[name] for part in parts]) for name in _TENSORS},
                paths=[path for part in parts for path in part["paths"]],
                groups=None,
                left_out=None,
            )
        return self._state

    def update(self, **fields: Any) -> None:
        """Replace some fields, and leave the checkpoint that they came from as it is."""
        self._state = cast(StoredFeatures, {**self.state(), **fields})

    def selected(self, rows: Tensor) -> "FeatureStore":
        """Return a store of only these rows, given as a mask or by number."""
        state: Mapping[str, Any] = self.state()
        rows = torch.arange(len(state["labels"]))[rows]
        store = FeatureStore(self.state())
        columns = {name: state[name][rows] for name in _TENSORS}
        store.update(
            **columns, paths=[state["paths"][row] for row in rows.tolist()], groups=None, left_out=None
        )
        return store

    def relabelled(self, new_labels: Sequence[int]) -> "FeatureStore":
        """Give each class a new label, or −1 to drop it. A file that joined classes share is kept once."""
        state = self.state()
        labels = torch.tensor(new_labels)[state["labels"]]
        rows = state["held_out"].argsort(stable=True)  # as a training image, if it was one
        rows = rows[labels[rows] >= 0]
        pairs = torch.stack([labels, state["digests"]], 1)[rows].numpy()
        kept = rows[np.unique(pairs, axis=0, return_index=True)[1]].sort().values
        store = self.selected(kept)
        store.update(labels=labels[kept])
        return store

    def counts(self, classes: int) -> Tensor:
        """Return the number of learnt and of held-out images in each class, [2, classes]."""
        state = self.state()
        return torch.bincount(classes * state["held_out"] + state["labels"], minlength=2 * classes).view(
            2, -1
        )

    def rows(self, held_out: bool) -> Tensor:
        """Return one split's rows by class and digest, so that the order of learning leaves no trace."""
        state = self.state()
        rows = (state["held_out"] == held_out).nonzero()[:, 0]
        rows = rows[state["digests"][rows].argsort(stable=True)]
        return rows[state["labels"][rows].argsort(stable=True)]

    def groups(self) -> Tensor:
        """Return each image's group of near copies, as the last solution found them."""
        state = self.state()
        return torch.arange(len(state["labels"])) if state["groups"] is None else state["groups"]

    def labelled(self, rows: Tensor, device: torch.device | str = "cpu") -> Labelled:
        columns = (self.state()["values"], self.state()["labels"], self.groups())
        return Labelled(*(column[rows].to(device) for column in columns))

    def scored_rows(self) -> Tensor:
        """Return the images that the run's score counts: its test images, or one of each group."""
        if not self.state()["cross_validated"]:
            return self.rows(held_out=True)
        rows = self.rows(held_out=False)
        return rows[judges(self.state()["labels"][rows], self.groups()[rows])]

    @torch.no_grad()
    def held_out_logits(self, method: Method, device: torch.device | str = "cpu") -> tuple[Tensor, Tensor]:
        """Return the logits of the `scored_rows` from a head that had not learnt them, and their labels."""
        state, rows = self.state(), self.scored_rows()
        features, labels, _ = self.labelled(rows, device)
        if state["cross_validated"]:
            assert state["left_out"] is not None
            return state["left_out"][rows].to(device), labels
        # In parts, since a random projection makes a row 25 times as wide.
        return torch.cat(list(map(method.classifier().read, features.split(4096)))), labels
