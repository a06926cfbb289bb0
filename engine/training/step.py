"""One training step of any stage of any method: frozen features, loss, gradients, update."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import update_bn

from cpns.engine.methods.base import Method, Stage
from cpns.engine.methods.batch import Batch
from cpns.engine.methods.probe import runs_frozen_in_step, trained_modules
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.blocks import Branch, Forward
from cpns.engine.models.vit import frozen_weights
from cpns.engine.runtime.capture import CapturedStep
from cpns.engine.runtime.ranks import Ranks, average_in_rank_order
from cpns.engine.runtime.replay_check import MUON_FILTERS, replay_mismatch
from cpns.engine.runtime.runtime import Runtime
from cpns.engine.runtime.streams import fork, on_stream
from cpns.engine.training.meter import Meter
from cpns.engine.training.optimizers import Optimizers
from cpns.pipelines.scenario import Task


class _Objective(nn.Module):
    """The stage's loss as a module. It holds only what is trained, so DDP never sees frozen extractors."""

    def __init__(self, stage: Stage, meter: Meter) -> None:
        super().__init__()
        self.trained = trained_modules(stage)
        self._loss, self._meter = stage.loss, meter

    def forward(self, batch: Batch) -> Tensor:
        losses = self._loss(batch)
        self._meter.add(losses.terms, losses.diagnostics)
        return losses.total()


def _wrap_in_ddp(objective: nn.Module, stream: torch.cuda.Stream | None, ranks: Ranks) -> nn.Module:
    """Build DDP on the stream that the step will be captured on, if there is one."""
    if stream:
        stream.wait_stream(torch.cuda.current_stream())  # which has just written the parameters
    # PyTorch 2.14 renames `broadcast_buffers`, and 2.11 lacks the new name.
    with on_stream(stream), warnings.catch_warnings(action="ignore", category=FutureWarning):
        # Training never reads the running statistics, so they are shared once, when it ends.
        wrapped = DistributedDataParallel(objective, broadcast_buffers=False, gradient_as_bucket_view=True)
    if stream:
        torch.cuda.current_stream().wait_stream(stream)
    if ranks.device.type == "cpu" and ranks.world_size > 2:
        wrapped.register_comm_hook(None, average_in_rank_order)
    return wrapped


class TrainStep:
    """Takes a step when called with this rank's images, the global batch's labels, and precomputed features.

    Those are the frozen extractors' features if `banked`, and then those of `fixed` if they were prefetched.
    """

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
        self._log_prior, self.ranks = log_prior, runtime.ranks
        self.meter = Meter(runtime.ranks)
        self._objective: nn.Module = _Objective(stage, self.meter)
        method.eval().requires_grad_(False)
        self._objective.train().requires_grad_(True)
        in_step = not banked and runs_frozen_in_step(method, stage)
        self._frozen_in_step: Sequence[Extractor] = stage.frozen if in_step else ()
        frozen = () if in_step else stage.frozen
        self.fixed = runtime.freeze([*([] if banked else frozen), *stage.teachers])
        self._widths = [extractor.width for extractor in (*frozen, *stage.teachers)]
        self._frozen_count, self._banked, self._method = len(frozen), banked, method
        self._sizes_seen: set[int] = set()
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
            bf16=runtime.precision == "bf16",
        )
        stream = runtime.capture_stream if runtime.cuda_graph else None
        if runtime.ranks.world_size > 1:
            self._objective = _wrap_in_ddp(self._objective, stream, runtime.ranks)
        self._captured: CapturedStep | None = None
        if stream:
            # DDP times its first ten steps with events, which cannot be recorded.
            eager_steps = 3 if runtime.ranks.world_size == 1 else 11
            self._captured = CapturedStep(self._step, stream, eager_steps, runtime.clock, supervisor=self)

    def __call__(self, images: Tensor, labels: Tensor, *precomputed: Tensor) -> None:
        step, size = self._captured or self._step, len(labels)
        if size in self._sizes_seen:
            step(images, labels, *precomputed)
            return
        self._sizes_seen.add(size)
        with self._runtime.first_call(size == self._batch_size):
            step(images, labels, *precomputed)
        self._runtime.agree_on_compiling()

    def recompute_bn_stats(self, batches: list[Tensor]) -> None:
        """Measure the trained extractors' BatchNorm statistics anew, at the weights that they have now."""
        batches = [images.contiguous(memory_format=self._runtime.memory_format) for images in batches]
        trained = dict.fromkeys(self._objective.modules())
        for module in trained:
            if isinstance(module, Extractor):
                update_bn(batches, module)
        for module in self._method.modules():
            if isinstance(module, Branch) and module.top in trained and module not in trained:
                for part, inputs in ((module.trunk, batches), (module.top, map(module.trunk, batches))):
                    if part in trained:
                        update_bn(inputs, part)

    def broadcast_buffers(self) -> None:
        """Give every rank the first one's BatchNorm statistics, so that all hold the same model."""
        for _, buffer in self._written_buffers():
            self._runtime.ranks.broadcast_(buffer)

    def _written_buffers(self) -> list[tuple[str, Tensor]]:
        frozen = frozen_weights(self._objective)
        return [(name, buffer) for name, buffer in self._objective.named_buffers() if buffer not in frozen]

    def close(self) -> None:
        """Free the gradients and the graphs now; the graphs refer back to this object."""
        self.optimizers.zero_grad()
        if self._captured:
            self._captured.release()
        self._captured = None

    def replay_mismatch(self, eager: Callable[[], None], replay: Callable[[], None]) -> str | None:
        written = [*self._objective.named_parameters(), *self._written_buffers()]
        filters = self.optimizers.muon_filters()
        state = [
            (MUON_FILTERS if each in filters else name.rpartition(".")[2], each) for name, each in written
        ]
        state += [*self.optimizers.tensors(), *self.meter.tensors()]
        kind = replay_mismatch(eager, replay, state, self.ranks)
        return kind and f"a replayed step and the eager one differ in their {kind}"

    def forget_partial_step(self) -> None:
        self.optimizers.forget_partial_step()
        if isinstance(self._objective, DistributedDataParallel):
            # Or DDP would refuse the next step, still waiting for this one's gradients.
            self._objective.reducer._reset_state()

    def give_up_capturing(self, why: str) -> None:
        self._runtime.give_up("cuda_graph", why)

    def _step(self, images: Tensor, labels: Tensor, *precomputed: Tensor) -> None:
        runtime = self._runtime
        self.optimizers.zero_grad()
        images = images.contiguous(memory_format=runtime.memory_format)
        forward = runtime.forward(full_batch=len(labels) == self._batch_size)
        streams: Sequence[torch.cuda.Stream | None] = [*runtime.frozen_streams] or [None]
        is_prefetched = len(precomputed) != int(self._banked)
        joins = [
            fork(stream, partial(self.fixed, images, forward, lane, len(streams)))
            for lane, stream in enumerate([] if is_prefetched else streams)
        ]

        @cache
        def await_fixed() -> tuple[list[Tensor], list[Tensor]]:
            features = [each for join in joins for each in join()]
            if precomputed:
                widths = self._widths[: len(self._widths) - len(features)]
                joined = precomputed[0] if len(precomputed) == 1 else torch.cat(precomputed, dim=1)
                features[:0] = (part.contiguous() for part in joined.split(widths, dim=1))
            return features[: self._frozen_count], features[self._frozen_count :]

        batch = Batch(
            images,
            labels,
            num_old=self._task.num_old,
            log_prior=self._log_prior,
            ranks=runtime.ranks,
            kernels=runtime.loss_kernel,
            run_trained=partial(self._run_trained, forward),
            await_fixed=await_fixed,
            frozen_in_step=self._frozen_in_step,
        )
        with runtime.autocast():
            loss = self._objective(batch)
        await_fixed()  # a stream must rejoin even if the loss did not ask for it
        self.optimizers.backward_and_step(loss)

    def _run_trained(self, forward: Forward, extractors: Sequence[nn.Module], images: Tensor) -> list[Tensor]:
        first, *others = extractors
        stream = self._runtime.branch_stream if others else None
        join_others = fork(stream, lambda: [forward(extractor, images) for extractor in others])
        return [forward(first, images), *join_others()]
