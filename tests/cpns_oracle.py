"""The CPNS objective written as it is defined, row by row, and what the tests need to compare with it."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F
from scipy.optimize import brentq

from cpns.kernels import CpnsTerms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="needs Triton")
BACKENDS = ["torch", pytest.param("triton", marks=needs_triton)]
DIFFERENTIABLE = ("features", "intra_weight", "intra_bias", "logits", "new_weight", "projected")

DISTANCES = {
    "kl": lambda c, other: (c.softmax(0) * (c.log_softmax(0) - other.log_softmax(0))).sum(),
    "mse": lambda c, other: ((c - other) ** 2).sum() / len(c),
    "cross_entropy": lambda c, other: -(c.softmax(0) * other.log_softmax(0)).sum(),
    "wasserstein": lambda c, other: (c.sort().values - other.sort().values).abs().mean(),
}


def oracle(
    features,
    intra_weight,
    intra_bias,
    intra_labels,
    logits=None,
    new_weight=None,
    projected=None,
    num_old=None,
    labels=None,
    new_count=None,
    row_count=None,
    beta=0.05,
    lam=0.5,
    gamma=1.0,
    intra=1.0,
    distance="kl",
    surrogate="probability",
    hold_delta=True,
    objective="default",
    epsilon=None,
):
    def at_the_bound(c, direction):
        """By Brent's method, in float64 whatever the dtype of the rest."""
        c, unit = c.detach().double().cpu(), F.normalize(direction.detach().double().cpu(), dim=0, eps=1e-300)

        def excess(length):
            return DISTANCES["kl"](c, c + length * unit).item() - epsilon

        longest = 4 * c.norm().item()
        return (unit * (brentq(excess, 0, longest) if excess(longest) > 0 else longest)).to(direction)

    def log_mass(scores, chosen):
        return scores[chosen].logsumexp(0) - scores.logsumexp(0)

    def mass(scores, chosen):
        return scores.softmax(0)[chosen].sum()

    def cost(scores, chosen):
        return -log_mass(scores, chosen) if surrogate == "log" else 1 - mass(scores, chosen)

    def mean(name, count):
        zero = 0 * features.sum()
        return torch.stack([zero, *(value + zero for value in rows[name])]).sum() / count if count else zero

    rows = {name: [] for name in CpnsTerms._fields[1:]}
    for row, (c, j) in enumerate(zip(features, intra_labels.tolist(), strict=True)):
        if j >= 0 and intra != 0:
            e_j = torch.arange(len(intra_weight), device=c.device) == j
            z = intra_weight @ c + intra_bias
            delta = intra_weight.T @ (z.softmax(0) - e_j.to(z.dtype))
            if epsilon:
                delta = at_the_bound(c, delta)
            z_bar = intra_weight @ (c + (delta.detach() if hold_delta else delta)) + intra_bias
            rows["intra_risk"].append(cost(z, e_j))
            if len(intra_weight) > 1:
                rows["intra_risk"].append(cost(z_bar, ~e_j))
                rows["intra_indicator"] += [z.argmax() != j, z_bar.argmax() == j]
            rows["intra_distance"].append(DISTANCES[distance](c, c + delta))
            rows["intra_pns"].append(mass(z, e_j) - mass(z_bar, e_j))
        if logits is None:
            continue

        o = logits[row]
        c_bar = c - 2 * beta * (c - projected[row].detach())
        if epsilon:
            c_bar = c + at_the_bound(c, projected[row] - c)
        o_bar = o + new_weight @ (c_bar - c)
        classes = torch.arange(len(o), device=c.device)
        chosen = classes == labels[row] if objective == "literal" else classes >= num_old
        if objective == "literal":
            rows["inter_risk"].append(cost(o, chosen) + cost(o_bar, ~chosen))
            rows["inter_indicator"] += [o.argmax() != labels[row], o_bar.argmax() == labels[row]]
        elif j >= 0:
            rows["inter_risk"].append(cost(o, chosen) + cost(o_bar, ~chosen))
            rows["inter_indicator"] += [mass(o, chosen) <= 0.5, mass(o_bar, chosen) > 0.5]
        else:
            rows["inter_risk"].append(cost(o, ~chosen))
            rows["inter_indicator"].append(mass(o, chosen) > 0.5)
        if j >= 0:
            rows["inter_pns"].append(mass(o, chosen) - mass(o_bar, chosen))
        rows["inter_distance"].append(DISTANCES[distance](c, c_bar))
        rows["projection"].append(
            (((c if objective == "literal" else c.detach()) - projected[row]) ** 2).sum()
        )

    num_new = int((intra_labels >= 0).sum()) if new_count is None else float(new_count)
    num_rows = len(features) if row_count is None else float(row_count)
    terms = {name: mean(name, num_new if "intra" in name or "pns" in name else num_rows) for name in rows}
    distances = 0 if epsilon else terms["intra_distance"] + terms["inter_distance"]
    loss = intra * terms["intra_risk"] + lam * terms["inter_risk"] + gamma * distances + terms["projection"]
    return CpnsTerms(loss, **terms)


def make_batch(rows=7, width=13, num_intra=5, num_classes=7, num_old=4, new_rows="some", dtype=torch.float32):
    """Arguments for `cpns_loss`: activations in `dtype`, weights in fp32, and U a slice of a wider head."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape):
        return torch.randn(shape, generator=generator).to(DEVICE)

    features, weight = draw(rows, width), draw(num_intra, width) * 1.5 / width**0.5
    # Half of the labels are the head's own choice, so that both outcomes of each indicator occur.
    labels = (features @ weight.T).argmax(1)
    labels[::2] = torch.randint(num_intra, (rows,), generator=generator)[::2].to(DEVICE)
    labels[{"some": slice(2, None, 3), "all": slice(0), "none": slice(None)}[new_rows]] = -1
    batch = {
        "features": features.to(dtype),
        "intra_weight": weight,
        "intra_bias": 0.3 * draw(num_intra),
        "intra_labels": labels,
    }
    if num_classes is None:
        return batch
    return batch | {
        "logits": (2 * draw(rows, num_classes)).to(dtype),
        "new_weight": (draw(num_classes, 3 * width) * 4 / width**0.5)[:, width : 2 * width],
        "projected": draw(rows, width).to(dtype),
        "num_old": num_old,
    }


def evaluate(function, batch, dtype=None, upstream=1.0, **settings):
    """Return every term by its name, and every gradient by its input's name."""
    leaves = {
        name: batch[name].detach().to(dtype).requires_grad_() for name in DIFFERENTIABLE if name in batch
    }
    terms = function(**batch | leaves, **settings)
    if function is not oracle:
        assert not any(term.requires_grad or term.dim() for term in terms[1:])
    # The oracle leaves an input out of its graph where a mean is empty; a backend must not, for DDP's sake.
    gradients = torch.autograd.grad(
        upstream * terms.loss, list(leaves.values()), materialize_grads=function is oracle
    )
    results = terms._asdict() | dict(zip(leaves, gradients, strict=True))
    return {name: value.detach().double() for name, value in results.items()}


def assert_agree(actual, expected, tolerance):
    """A gradient is judged against its largest entry, and a term against its size or 0.05 if that is more."""
    assert actual.keys() == expected.keys()
    for name, value in expected.items():
        size = max(value.abs().max().item(), 1e-6 if value.dim() else 0.05)
        assert actual[name].shape == value.shape, name
        assert (actual[name] - value).abs().max().item() <= tolerance * size, name
