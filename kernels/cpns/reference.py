"""The CPNS loss in plain PyTorch: any device, every distance, both objectives.

B rows, d features, J outputs of the intra head, K outputs of the main head.

Each risk depends on a probability q only through its log-odds m = log q − log(1 − q), a difference of two
log-sum-exps that stays finite for any logits:

    −log q = softplus(−m)     −log(1 − q) = softplus(m)     1 − q = sigmoid(−m)     q = sigmoid(m)
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class CpnsSettings(NamedTuple):
    """The arguments of `cpns_loss` that both backends take as constants."""

    beta: float
    lam: float
    gamma: float
    intra: float
    distance: str
    surrogate: str
    hold_delta: bool
    objective: str
    epsilon: float | None


# The search for a step of fixed size: its longest, in units of ‖c‖, and how often it halves that.
LONGEST_STEP, BISECTIONS = 4, 20


def _kl(factual: Tensor, counterfactual: Tensor) -> Tensor:
    log_factual = factual.log_softmax(1)
    return (log_factual.exp() * (log_factual - counterfactual.log_softmax(1))).sum(1)


def _mse(factual: Tensor, counterfactual: Tensor) -> Tensor:
    return (factual - counterfactual).square().mean(1)


def _cross_entropy(factual: Tensor, counterfactual: Tensor) -> Tensor:
    return -(factual.softmax(1) * counterfactual.log_softmax(1)).sum(1)


def _wasserstein(factual: Tensor, counterfactual: Tensor) -> Tensor:
    return (factual.sort(1).values - counterfactual.sort(1).values).abs().mean(1)


def _softplus(log_odds: Tensor) -> Tensor:
    # At the default threshold of 20 the switch to the identity would show in float64.
    return F.softplus(log_odds, threshold=40)


DISTANCES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "kl": _kl,
    "mse": _mse,
    "cross_entropy": _cross_entropy,
    "wasserstein": _wasserstein,
}
# The cost of an event that should not happen, from its log-odds.
SURROGATES: dict[str, Callable[[Tensor], Tensor]] = {"probability": torch.sigmoid, "log": _softplus}


def reference_terms(
    features: Tensor,
    intra_weight: Tensor,
    intra_bias: Tensor,
    intra_labels: Tensor,
    logits: Tensor | None,
    new_weight: Tensor | None,
    projected: Tensor | None,
    labels: Tensor | None,
    num_old: int,
    new_count: Tensor | None,
    row_count: Tensor | None,
    settings: CpnsSettings,
) -> tuple[Tensor, Tensor]:
    """Return the loss, and the nine other fields of `CpnsTerms` as one detached vector."""
    inputs = (features, intra_weight, intra_bias, logits, new_weight, projected)
    is_double = any(tensor is not None and tensor.dtype == torch.float64 for tensor in inputs)
    dtype = torch.float64 if is_double else torch.float32

    with torch.autocast(features.device.type, enabled=False):
        features = features.to(dtype)
        is_new = intra_labels >= 0
        new_share = is_new * _reciprocal(is_new.sum() if new_count is None else new_count, dtype)  # [B]

        intra_risk, intra_distance, intra_indicator, intra_pns = _intra_terms(
            features, intra_weight.to(dtype), intra_bias.to(dtype), intra_labels, new_share, settings
        )
        loss = settings.intra * intra_risk + settings.gamma * intra_distance

        if logits is None or new_weight is None or projected is None:
            inter_terms = features.new_zeros(5).unbind()
        else:
            row_share = 1 / len(features) if row_count is None else _reciprocal(row_count, dtype)
            row_values, row_pns = _inter_rows(
                features,
                logits.to(dtype),
                new_weight.to(dtype),
                projected.to(dtype),
                labels,
                num_old,
                is_new,
                settings,
            )
            inter_terms = (*(row_values.sum(1) * row_share).unbind(), row_pns @ new_share)
            loss = loss + settings.lam * inter_terms[0] + settings.gamma * inter_terms[1] + inter_terms[2]

        inter_risk, inter_distance, projection, inter_indicator, inter_pns = inter_terms
        with torch.no_grad():
            terms = [intra_risk, inter_risk, intra_distance, inter_distance, projection]
            report = torch.stack([*terms, intra_indicator, inter_indicator, intra_pns, inter_pns])
    return loss, report


def _reciprocal(count: Tensor, dtype: torch.dtype) -> Tensor:
    count = count.detach().to(dtype)
    return torch.where(count > 0, count.reciprocal(), 0.0)


def _label_log_odds(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """For logits [2, B, classes] and labels [B]: the label's log-odds, and whether it wins, each [2, B]."""
    index = labels[None, :, None].expand(2, -1, 1)
    target = logits.gather(2, index).squeeze(2)
    rivals = logits.scatter(2, index, float("-inf"))
    return target - rivals.logsumexp(2), target > rivals.detach().amax(2)


@torch.no_grad()
def bounded_step(features: Tensor, direction: Tensor, epsilon: float) -> Tensor:
    """The longest step [B, d] along each row's `direction` whose KL is at most `epsilon`.

    The KL is convex in the step's length and least at 0, so it only rises, and bisection finds that length.
    """
    unit, length = F.normalize(direction), torch.zeros_like(features[:, :1])
    stride = LONGEST_STEP * features.norm(dim=1, keepdim=True)
    for _ in range(BISECTIONS):
        stride = stride / 2
        length = length + stride * (_kl(features, features + (length + stride) * unit)[:, None] <= epsilon)
    return length * unit


def _intra_terms(
    features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor, new_share: Tensor, settings: CpnsSettings
) -> tuple[Tensor, ...]:
    """Return R_intra, D_intra, the indicator risk and the PNS estimate."""
    labels = labels.long().clamp(min=0)  # Old rows take any label: their share is 0.
    logits = F.linear(features, weight, bias)
    if settings.intra == 0 or len(weight) == 1:
        # A single output has p = 1 and Δ = 0. The zero stays in the graph, as DDP expects every gradient.
        return ((logits * 0).sum(),) * 4

    is_label = labels[:, None] == torch.arange(len(weight), device=labels.device)
    if settings.epsilon is None:
        delta = (logits.softmax(1) - is_label.to(logits.dtype)) @ weight
    else:  # that gradient over 1 − p_j, which keeps its direction however well the row is learnt
        rivals = logits.masked_fill(is_label, float("-inf")).softmax(1)
        delta = bounded_step(features, (rivals - is_label.to(logits.dtype)) @ weight, settings.epsilon)
    counterfactual = features + delta
    risk_input = features + delta.detach() if settings.hold_delta else counterfactual
    log_odds, wins = _label_log_odds(torch.stack([logits, F.linear(risk_input, weight, bias)]), labels)

    cost = SURROGATES[settings.surrogate]
    factual_odds, counterfactual_odds = log_odds.unbind()
    risk = cost(-factual_odds) + cost(counterfactual_odds)
    distance = DISTANCES[settings.distance](features, counterfactual)
    probability = log_odds.detach().sigmoid()
    indicator = (~wins[0]).to(risk.dtype) + wins[1]
    return (torch.stack([risk, distance, indicator, probability[0] - probability[1]]) @ new_share).unbind()


def _inter_rows(
    features: Tensor,
    logits: Tensor,
    weight: Tensor,
    projected: Tensor,
    labels: Tensor | None,
    num_old: int,
    is_new: Tensor,
    settings: CpnsSettings,
) -> tuple[Tensor, Tensor]:
    """Return each row's risk, distance, projection error and indicator risk [4, B], and its PNS [B]."""
    if settings.epsilon is None:
        shift = (features - projected.detach()) * (-2 * settings.beta)
    else:
        shift = bounded_step(features, projected - features, settings.epsilon)
    both_logits = torch.stack([logits, torch.addmm(logits, shift, weight.T)])
    cost = SURROGATES[settings.surrogate]

    if settings.objective == "literal":
        assert labels is not None
        log_odds, wins = _label_log_odds(both_logits, labels.long())
        factual_odds, counterfactual_odds = log_odds.unbind()
        risk = cost(-factual_odds) + cost(counterfactual_odds)
        indicator = (~wins[0]).to(risk.dtype) + wins[1]
        residual = features - projected
    else:
        log_odds = both_logits[..., num_old:].logsumexp(2) - both_logits[..., :num_old].logsumexp(2)
        factual_odds, counterfactual_odds = log_odds.unbind()
        risk = cost(torch.where(is_new, -factual_odds, factual_odds)) + is_new * cost(counterfactual_odds)
        says_new = log_odds > 0
        indicator = (says_new[0] != is_new).to(risk.dtype) + (says_new[1] & is_new)
        residual = features.detach() - projected

    distance = DISTANCES[settings.distance](features, features + shift)
    probability = log_odds.detach().sigmoid()
    return torch.stack([risk, distance, residual.square().sum(1), indicator]), probability[0] - probability[1]
