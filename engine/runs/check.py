"""`cpns check`: tests on a CPU whether a method does what the engine needs of it."""

import shutil
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from cpns.configs.schema import Config
from cpns.engine.memory.exemplars import own_choice
from cpns.engine.methods.base import Losses, Method, PerBatch, Stage, StageData, TaskData
from cpns.engine.methods.build import grow
from cpns.engine.methods.probe import (
    ALONE,
    agree,
    stage_losses,
    synthetic_batch,
    synthetic_data,
    trained_modules,
)
from cpns.engine.models.blocks import Branch
from cpns.engine.runs.setup import set_up
from cpns.engine.runs.start import Start
from cpns.engine.runs.train import run
from cpns.engine.runtime.ranks import Ranks
from cpns.engine.storage.checkpoint import Checkpoint
from cpns.engine.storage.names import CHECKPOINTS
from cpns.engine.storage.run_folder import RunFolder, finished_checkpoint
from cpns.pipelines.scenario import Task, split_into_tasks

SMALL_RUN = (
    *("runtime=plain", "runtime.device=cpu", "train.max_steps=3", "scenario.max_tasks=3", "data.workers=0"),
    *("run.save_every=0", "run.keep_images=false", "run.start_from=null"),
)


def check_method(config: Config) -> list[str]:
    """Return a sentence for each problem that the method and the plug-in of `config` have."""
    found: dict[str, str] = {}  # where each problem first showed
    seen: list[Losses] = []
    method, size = set_up(config, ALONE, Start()).method, config.data.image_size
    for task in split_into_tasks(8, None, [3, 2, 3]):
        grow(method, task, config.seed)
        with torch.no_grad():
            for parameter in method.double().parameters():  # in training's place: a teacher must differ
                parameter.add_(0.1 * torch.rand_like(parameter) - 0.03)
        for stage in method.stages(task):
            for problem in (
                *_problems_of_a_stage(method, stage),
                *_problems_of_a_step(method, stage, task, size, seen),
                *_problems_of_passes(method, stage, task, size),
            ):
                found.setdefault(problem, f"Task {task.index + 1}, stage {stage.name}")
        method.finish(task)
        for problem in _problems_of_choosing(method.double().eval(), task, size):
            found.setdefault(problem, f"Task {task.index + 1}")
    of_steps = [f"{where}: {problem}" for problem, where in found.items()]
    return [*of_steps, *_weights_without_a_term(seen), *_problems_of_resuming(config)]


def _weights_without_a_term(seen: list[Losses]) -> Iterator[str]:
    """Find misspelt weights. One step cannot show them, since a weight's term may come in a later task."""
    terms = sorted({name for losses in seen for name in losses.terms})
    for name in sorted({name for losses in seen for name in losses.weights}.difference(terms)):
        yield f"The weight {name!r} belongs to no term. The terms are {', '.join(terms)}."


def _problems_of_a_stage(method: Method, stage: Stage) -> Iterator[str]:
    if stage.data in ("exemplars", "balanced") and not method.keeps_exemplars:
        yield f"its data is {stage.data!r}, and the method keeps no exemplars. Set keeps_exemplars = True."
    trained = set(trained_modules(stage).parameters())
    trunks = [each.trunk for each in stage.frozen if isinstance(each, Branch)]
    if method.accepts_bank and any(not trained.isdisjoint(trunk.parameters()) for trunk in trunks):
        yield "it trains the trunk of frozen branches, so stored features go stale. Set accepts_bank = False."


def _problems_of_passes(method: Method, stage: Stage, task: Task, size: int) -> Iterator[str]:
    """Run the stage's hooks as one rank, and as another that has had one more batch of each pass."""
    (images, *_), _ = synthetic_batch(stage, task, size, keeps_old=False)
    labels = task.num_old + torch.arange(len(images)) % task.num_new
    alone, before = synthetic_data(method, task, images, labels), _weights(method)

    def with_another_batch(function: PerBatch, data: StageData = "new", **options: bool) -> list[Tensor]:
        with torch.random.fork_rng([]):
            synthetic_data(method, task, 1 - images, labels).batch_means(function, data, **options)
        return alone.batch_means(function, data, **options)

    def outcome(hook: Callable[[TaskData], None], data: TaskData) -> dict[str, Tensor]:
        with torch.no_grad(), torch.random.fork_rng([]):
            hook(data)
        after = _weights(method)
        method.load_state_dict(before)
        return after

    for name, hook in (("prepare", stage.prepare), ("conclude", stage.conclude)):
        if hook:
            first, second = (
                outcome(hook, alone),
                outcome(hook, replace(alone, batch_means=with_another_batch)),
            )
            if key := _first_difference(first, second):
                yield (
                    f"after {name}, {key} depends on which batches a rank has had. Let the function that "
                    "batch_means calls keep nothing, and use the means that it returns."
                )


def _problems_of_choosing(method: Method, task: Task, size: int) -> Iterator[str]:
    if not method.keeps_exemplars:
        return
    model, before = method.classifier(), _weights(method)
    with torch.no_grad():
        features = model.neck(model.features(torch.randn(5, 3, size, size).double()))
    own_choice(method.choose_exemplars, task.num_old, features, 3)
    if key := _first_difference(before, _weights(method)):
        yield f"choose_exemplars changes {key}, and only the first rank runs it. Use a stage's conclude."


def _weights(method: Method) -> dict[str, Tensor]:
    return {name: tensor.clone() for name, tensor in method.state_dict().items()}


def _first_difference(first: dict[str, Tensor], second: dict[str, Tensor]) -> str | None:
    return next((name for name in first if not agree(first[name], second.get(name))), None)


def _problems_of_a_step(
    method: Method, stage: Stage, task: Task, size: int, seen: list[Losses]
) -> Iterator[str]:
    """Compare a step on one rank and on two, in eval mode, since BatchNorm differs by rank by design.

    The step's losses are appended to `seen`.
    """
    method.eval().requires_grad_(False)
    trained = list(trained_modules(stage).requires_grad_(True).parameters())
    images, labels = synthetic_batch(stage, task, size, method.keeps_exemplars)
    with _Copies() as copies, _Reads() as reads:
        alone = stage_losses(stage, task, images, labels)
    seen.append(alone)
    for place in dict.fromkeys(reads.places + copies.places) if method.capturable else ():
        yield f"{place} reads a value on the CPU. Mask rows, or set capturable = False."
    gradients = torch.autograd.grad(alone.total(), trained, allow_unused=True)
    idle = {id(parameter) for parameter, gradient in zip(trained, gradients, strict=True) if gradient is None}
    if names := [name for name, parameter in method.named_parameters() if id(parameter) in idle]:
        yield f"{names[0]} is in a Group and not in the loss. Several ranks would wait for its gradient."
    remedy = "Take means with batch.mean, and compare rows through batch.gather."
    try:
        pair = _on_two_ranks(lambda ranks: stage_losses(stage, task, images, labels, ranks))
    except Exception as error:
        yield f"the loss fails on 2 ranks ({type(error).__name__}: {error}). {remedy}"
        return
    mean = {name: sum(each.terms.get(name, torch.zeros(())) for each in pair) / 2 for name in alone.terms}
    differing = [name for name, term in alone.terms.items() if not agree(term, torch.as_tensor(mean[name]))]
    for name in differing:
        yield f"the term {name!r} is another on 2 ranks than on 1. {remedy}"
    shared = torch.autograd.grad((pair[0].total() + pair[1].total()) / 2, trained, allow_unused=True)
    if not differing and not all(map(agree, gradients, shared)):
        yield f"the gradient is another on 2 ranks than on 1. {remedy}"


@dataclass(frozen=True)
class _ThreadRanks(Ranks):
    """Two threads stand for two ranks. One autograd graph then spans both, as their collectives would."""

    parts: dict[int, Tensor] = field(default_factory=dict)
    barrier: threading.Barrier = field(default_factory=lambda: threading.Barrier(2, timeout=60))

    def differentiable_sum(self, tensor: Tensor) -> Tensor:
        self.parts[self.rank] = tensor
        self.barrier.wait()
        total = self.parts[0] + self.parts[1]
        self.barrier.wait()
        return total

    def sum_(self, tensor: Tensor) -> Tensor:
        return tensor.copy_(self.differentiable_sum(tensor.clone()))


def _on_two_ranks(work: Callable[[Ranks], Losses]) -> list[Losses]:
    first = _ThreadRanks(ALONE.device, 0, 2)

    def on(ranks: _ThreadRanks) -> Losses:
        try:
            losses = work(ranks)
            ranks.barrier.wait()
            return losses
        except Exception:
            ranks.barrier.abort()
            raise

    with ThreadPoolExecutor(2) as threads:
        jobs = [threads.submit(on, ranks) for ranks in (first, replace(first, rank=1))]
    if errors := [error for job in jobs if (error := job.exception())]:
        # The other thread's broken barrier only follows from the real error.
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
    return [job.result() for job in jobs]


def _caller() -> str:
    """Return the innermost line outside PyTorch and this file."""
    ours = (str(Path(torch.__file__).parent), __file__)
    frame = next(each for each in reversed(traceback.extract_stack()) if not each.filename.startswith(ours))
    return f"{frame.filename}, line {frame.lineno},"


class _Reads(TorchDispatchMode):
    """Finds the operators whose result, or its shape, a GPU would have to send back."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)
        if op is torch.ops.aten.index.Tensor:  # only a mask makes its shape depend on values
            waits = {index.dtype for index in args[1] if index is not None} & {torch.bool}
        if waits:
            self.places.append(_caller())
        return op(*args, **(kwargs or {}))


class _Copies(TorchFunctionMode):
    """Finds the copies to the host, which on a CPU are no operators at all."""

    def __init__(self) -> None:
        super().__init__()
        self.places: list[str] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.cpu, Tensor.numpy, Tensor.tolist):
            self.places.append(_caller())
        return function(*args, **(kwargs or {}))


def _problems_of_resuming(config: Config) -> Iterator[str]:
    """Train a short run unbroken, and again from inside each stage and from each task's end."""
    checkpoints: list[Checkpoint] = []
    with TemporaryDirectory() as scratch:
        config.run.dir = f"{scratch}/whole"
        run(deepcopy(config), ALONE, on_save=checkpoints.append)
        whole = checkpoints.pop()["model"]
        for checkpoint in (
            each for each in checkpoints if not each["progress"] or each["progress"].get("step", 1) == 1
        ):
            config.run.dir = shutil.copytree(f"{scratch}/whole", f"{scratch}/resumed", dirs_exist_ok=True)
            shutil.rmtree(Path(config.run.dir) / CHECKPOINTS)
            (Path(config.run.dir) / CHECKPOINTS).mkdir()
            RunFolder(config.run.dir).write_checkpoint(checkpoint)
            done = len(checkpoint["history"])
            where = f"Resumed {f'inside task {done + 1}' if checkpoint['progress'] else f'after task {done}'}"
            remedy = "Keep all state in modules, parameters and buffers, and let grow and finish use no data."
            try:
                run(deepcopy(config), ALONE)
            except Exception as error:
                reason = " ".join(str(error).split())
                yield f"{where}, the run fails ({type(error).__name__}: {reason}). {remedy}"
                return
            resumed = finished_checkpoint(config.run.dir)["model"]
            if name := _first_difference(whole, resumed):
                yield f"{where}, the run ends with another {name} than an unbroken one. {remedy}"
                return
