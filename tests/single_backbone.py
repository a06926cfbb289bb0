"""A step of a single-backbone method, and the terms of its loss row by row in float64."""

import math
from copy import deepcopy

import torch
from torch.nn import functional as F

from support import (
    assert_step_matches,
    make_step,
    pooled,
    random_images,
)

OLD = 5
MIXED, ALL_OLD, ALL_NEW = [0, 6, 3, 7, 6, 3], [0, 1, 2, 3, 4, 0], [5, 6, 7, 5, 6, 7]
LESS_FORGET_WEIGHT = 5 * math.sqrt(5 / 3)


def cosine(first, second):
    return first @ second / first.norm() / second.norm()


def kl(p, q):
    return (p * (p / q).log()).sum()


class Case:
    """A step, and beside it a twin of its method with the features of the same images."""

    def __init__(self, name, plugin="none", *overrides, labels=MIXED, **options):
        self.method, self.step = make_step(
            f"method={name}", f"plugin={plugin}", *overrides, double=True, **options
        )
        self.whole_twin = deepcopy(self.method)
        self.twin = getattr(self.whole_twin, "host", self.whole_twin)
        self.images, self.labels = random_images(len(labels), dtype=torch.float64), torch.tensor(labels)
        self.features = pooled(self.twin.extractor, self.images)
        if hasattr(self.twin, "teacher"):
            self.old_features = pooled(self.twin.teacher.extractors[0].eval(), self.images)

    def check(self, terms, **weights):
        total = sum(weights.get(name, 1) * term for name, term in terms.items())
        assert_step_matches(self.method, self.step, self.images, self.labels, self.whole_twin, terms, total)

    def distillation(self, logits, old_logits):
        rows = zip(old_logits, logits[:, :OLD], strict=True)
        return sum(kl((old / 2).softmax(0), (new / 2).softmax(0)) for old, new in rows) / len(logits)

    def lucir_terms(self, features=None, old_features=None):
        features = self.features if features is None else features
        head, rows = self.twin.head, range(len(features))
        cosines = torch.stack([torch.stack([cosine(f, w) for w in (*head.old, *head.new)]) for f in features])
        terms = {"classification": F.cross_entropy(head.scale * cosines, self.labels)}
        if not hasattr(self.twin, "teacher"):
            return terms
        old_features = self.old_features if old_features is None else old_features
        shortfalls = [
            (0.5 - cosines[i, self.labels[i]] + rival).clamp(min=0)
            for i in rows
            if self.labels[i] < OLD
            for rival in sorted(cosines[i, OLD:])[-2:]
        ]
        terms["less_forget"] = sum(1 - cosine(features[i], old_features[i]) for i in rows) / len(rows)
        terms["ranking"] = torch.stack(shortfalls).mean() if shortfalls else torch.zeros(())
        return terms
