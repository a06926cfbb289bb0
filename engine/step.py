"""One training step of any stage of any method: frozen features, loss, gradients, update."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from cpns.engine.batch import Batch
from cpns.engine.capture import CapturedStep
from cpns.engine.meter import Meter
from cpns.engine.methods.base import Method, Stage
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.frozen import Forward
from cpns.engine.optimizers import Optimizers
from cpns.engine.runtime import Runtime
from cpns.engine.streams import fork
from cpns.pipelines.plan import rank_slice
from cpns.pipelines.scenario import Task


class _Objective(nn.Module):
    """Only what the stage trains, so that DDP knows nothing of the frozen extractors."""

    def __init__(self, stage: Stage, meter: Meter) -> None:
        super().__init__()
        self.trained = nn.ModuleList(module for group in stage.groups for module in group.modules)
        self._loss, self._meter = stage.loss, meter

    def forward(self, batch: Batch) -> Tensor:
        losses = self._loss(batch)
        self._meter.add(losses.terms, losses.diagnostics)
        weighted = [term * losses.weights.get(name, 1) for name, term in losses.terms.items()]
        return sum(weighted[1:], weighted[0])


class TrainStep:
    """Call it with this rank's images, the global batch's labels and, if `banked`, the frozen features."""

    def __init__(
        self,
        method: Method,
        stage: Stage,
        task: Task,
        runtime: Runtime,
        *,
        batch_size: int,
        clip_norm: float | None = None,
        banked: bool = False,
        log_prior: Tensor | None = None,
    ) -> None:
        self._runtime, self._task, self._batch_size = runtime, task, batch_size
        self._log_prior = log_prior
        self.meter = Meter(runtime.ranks)
        self._objective: nn.Module = _Objective(stage, self.meter)
        method.eval().requires_grad_(False)
        self._objective.train().requires_grad_(True)
        fixed = [*([] if banked else stage.frozen), *stage.teachers]
        self._fixed, self._fixed_count = runtime.freeze(fixed), len(fixed)
        self._frozen_widths = [extractor.width for extractor in stage.frozen]
        self.optimizers = Optimizers(
            [
                (list(nn.ModuleList(group.modules).parameters()), group.schedule.resized(stage.epochs))
                for group in stage.groups
            ],
            kind=runtime.settings.optimizer,
            device=runtime.device,
            clip_norm=clip_norm,
            scale_loss=runtime.precision == "fp16",
            capturable=runtime.cuda_graph,
        )
        if runtime.ranks.count > 1:
            with (
                torch.cuda.stream(runtime.capture_stream) if runtime.capture_stream else nullcontext(),
                # PyTorch 2.14 renames `broadcast_buffers`, and 2.11 lacks the new name.
                warnings.catch_warnings(action="ignore", category=FutureWarning),
            ):
                # Training never reads the running statistics, so they are shared once, when it ends.
                self._objective = DistributedDataParallel(
                    self._objective, broadcast_buffers=False, gradient_as_bucket_view=True
                )
            if runtime.capture_stream:
                torch.cuda.current_stream().wait_stream(runtime.capture_stream)
        self._run: Callable[..., None] | None = None
        if runtime.capture_stream:
            # DDP times its first ten steps with events, which cannot be recorded.
            eager_steps = 3 if runtime.ranks.count == 1 else 11
            self._run = CapturedStep(self._step, runtime.capture_stream, eager_steps)

    def __call__(self, *inputs: Tensor) -> None:
        (self._run or self._step)(*inputs)

    def settle_statistics(self, batches: list[Tensor]) -> None:
        """Measure the trained extractors' BatchNorm statistics anew, at the weights that they have now."""
        for module in self._objective.modules():
            if isinstance(module, Extractor):
                update_bn(
                    [images.contiguous(memory_format=self._runtime.memory_format) for images in batches],
                    module,
                )

    def share_statistics(self) -> None:
        """Give every rank the first one's BatchNorm statistics, so that all hold the same model."""
        for buffer in self._objective.buffers():
            self._runtime.ranks.copy_from_main_(buffer)

    def close(self) -> None:
        """Free the gradients and the graphs now; the graphs refer back to this object."""
        self.optimizers.clear_gradients()
        self._run = None

    def _step(self, images: Tensor, labels: Tensor, banked: Tensor | None = None) -> None:
        runtime = self._runtime
        self.optimizers.clear_gradients()
        images = images.contiguous(memory_format=runtime.memory_format)
        forward = runtime.forward(full_batch=len(labels) == self._batch_size)
        streams: Sequence[torch.cuda.Stream | None] = [*runtime.frozen_streams] or [None]
        joins = [
            fork(
                stream,
                partial(self._fixed, images, forward, rank_slice(self._fixed_count, lane, len(streams))),
            )
            for lane, stream in enumerate(streams)
        ]

        @cache
        def await_fixed() -> tuple[list[Tensor], list[Tensor]]:
            features = [] if banked is None else list(banked.split(self._frozen_widths, dim=1))
            features += [each for join in joins for each in join()]
            return features[: len(self._frozen_widths)], features[len(self._frozen_widths) :]

        batch = Batch(
            images,
            labels,
            num_old=self._task.num_old,
            log_prior=self._log_prior,
            ranks=runtime.ranks,
            kernels=runtime.loss_kernel,
            run_trained=partial(self._run_trained, forward),
            await_fixed=await_fixed,
        )
        with runtime.autocast():
            loss = self._objective(batch)
        await_fixed()  # a stream must rejoin even if the loss did not ask for it
        self.optimizers.minimise(loss)

    def _run_trained(self, forward: Forward, extractors: Sequence[nn.Module], images: Tensor) -> list[Tensor]:
        first, *others = extractors
        stream = self._runtime.branch_stream if others else None
        join_others = fork(stream, lambda: [forward(extractor, images) for extractor in others])
        return [forward(first, images), *join_others()]
