"""The optimisers of a stage, their learning rates and the loss scale."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from cpns.configs.schema import Schedule
from cpns.engine.runtime.apex import apex_fused_sgd
from cpns.engine.training.muon import Muon


def learning_rate(schedule: Schedule, epochs_done: float) -> float:
    epoch = int(epochs_done)
    if schedule.decay == "constant":
        return schedule.lr
    if schedule.decay == "step":
        return schedule.lr * 0.1 ** sum(epoch >= milestone for milestone in schedule.milestones)
    if schedule.decay == "quarter_cosine":  # CODA-Prompt's, which starts to fall only in the third epoch
        return schedule.lr * math.cos(0.99 * math.pi / 2 * max(0, epoch - 1) / max(1, schedule.epochs - 1))
    elapsed = epochs_done if schedule.decay == "cosine_by_step" else epoch
    return schedule.lr * (1 + math.cos(math.pi * elapsed / schedule.epochs)) / 2


class Optimizers:
    """One optimiser for each parameter group of a stage, with a shared loss scaler."""

    def __init__(
        self,
        groups: Sequence[tuple[list[nn.Parameter], Schedule]],
        *,
        kind: str,
        device: torch.device,
        clip_norm: float | None,
        scale_loss: bool,
        capturable: bool,
        bf16: bool = False,
    ) -> None:
        self._groups, self._clip_norm = groups, clip_norm
        self._optimizers = [_build(*group, kind, device, capturable, bf16) for group in groups]
        # From the default of 2¹⁶, every stage would lose its first steps to overflow. So start low and climb.
        self._scaler = torch.amp.GradScaler(device.type, 2.0**10, growth_interval=500, enabled=scale_loss)
        self.rates = [schedule.lr for _, schedule in groups]

    def set_learning_rates(self, epochs_done: float) -> None:
        rates = [learning_rate(schedule, epochs_done) for _, schedule in self._groups]
        if rates == self.rates:
            return
        self.rates = rates
        for optimizer, rate in zip(self._optimizers, rates, strict=True):
            (group,) = optimizer.param_groups
            if isinstance(group["lr"], Tensor):
                group["lr"].fill_(rate)  # in place: a captured step reads this very address
            else:
                group["lr"] = rate

    def state(self) -> dict[str, Any]:
        """Return the momenta and the loss scale, in a form that is the same on any device and kernel."""
        momenta = [
            [dict(optimizer.state[parameter]) for parameter in parameters]
            for optimizer, (parameters, _) in zip(self._optimizers, self._groups, strict=True)
        ]
        return {"momenta": momenta, "scaler": self._scaler.state_dict()}

    def tensors(self) -> list[tuple[str, Tensor]]:
        """Return every tensor that an update writes besides the parameters, each with its kind."""
        states = [state for optimizer in self._optimizers for state in optimizer.state.values()]
        named = [item for state in (*states, vars(self._scaler)) for item in state.items()]
        return [(name.lstrip("_"), value) for name, value in named if isinstance(value, Tensor)]

    def load(self, state: dict[str, Any]) -> None:
        for optimizer, momenta in zip(self._optimizers, state["momenta"], strict=True):
            (group,) = optimizer.param_groups
            for parameter, stored in zip(group["params"], momenta, strict=True):
                for name, tensor in stored.items():
                    if name == "step":
                        restored = tensor.to(parameter.device if group["fused"] else "cpu", copy=True)
                    else:
                        restored = torch.empty_like(parameter).copy_(tensor)  # fused kernels need its layout
                    optimizer.state[parameter][name] = restored
        if state["scaler"]:
            self._scaler.load_state_dict(state["scaler"])

    def zero_grad(self) -> None:
        for parameters, _ in self._groups:
            for parameter in parameters:
                parameter.grad = None

    def forget_partial_step(self) -> None:
        """Undo what the loss scaler notes between `backward` and its `update`, if a step broke off there."""
        vars(self._scaler).get("_per_optimizer_states", {}).clear()
        for optimizer in self._optimizers:
            for name in ("grad_scale", "found_inf"):
                vars(optimizer).pop(name, None)

    def muon_filters(self) -> set[Tensor]:
        groups = [parameters for parameters, schedule in self._groups if schedule.optimizer == "muon"]
        return {parameter for parameters in groups for parameter in parameters if parameter.ndim == 4}

    def backward_and_step(self, loss: Tensor) -> None:
        self._scaler.scale(loss).backward()
        for optimizer, (parameters, _) in zip(self._optimizers, self._groups, strict=True):
            # Each group by itself, or the large gradient of CPNS's projector would shrink the host's steps.
            if self._clip_norm:
                self._scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(parameters, self._clip_norm)
            self._scaler.step(optimizer)
        self._scaler.update()


def _build(
    parameters: list[nn.Parameter],
    schedule: Schedule,
    kind: str,
    device: torch.device,
    capturable: bool,
    bf16: bool,
) -> torch.optim.Optimizer:
    rate = torch.tensor(schedule.lr, device=device) if capturable else schedule.lr
    shared: dict[str, Any] = {"lr": rate, "weight_decay": schedule.weight_decay}
    fused = True if kind != "plain" else None
    if schedule.optimizer == "adam":
        betas = (schedule.momentum, 0.999)
        return torch.optim.Adam(parameters, betas=betas, fused=fused, capturable=capturable, **shared)
    shared["momentum"] = schedule.momentum
    optimizer: torch.optim.Optimizer
    if schedule.optimizer == "muon":
        optimizer = Muon(parameters, bf16=bf16, fused=fused, **shared)
    elif kind == "apex":
        return apex_fused_sgd(device)(parameters, **shared)
    else:
        optimizer = torch.optim.SGD(parameters, fused=fused, **shared)
    # The fused kernel leaves its momentum uninitialised if the loss scaler skips the first step.
    # Starting from zero gives the same updates.
    for parameter in parameters:
        optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer
