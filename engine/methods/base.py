"""The interface between a method and the engine.

To add a method, write a `Method` in a file of this folder, and give it an entry in `configs/methods.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

from torch import Tensor, nn

from cpns.configs.errors import UserError
from cpns.configs.fields import check_literals
from cpns.configs.method_settings import MethodSettings
from cpns.configs.schema import Schedule
from cpns.engine.methods.batch import Batch
from cpns.engine.models.backbones import Extractor
from cpns.engine.models.heads import Classifier
from cpns.pipelines.scenario import Task

# The images of a stage or a pass:
#   all        the new classes and the exemplars
#   new        the new classes alone
#   exemplars  the exemplars of the old classes alone
#   balanced   those, and as many images of each new class, which are chosen as exemplars are
#   reserved   the images of `Method.reserved_share`
#   seen       every image of the classes so far, for an upper bound
StageData = Literal["all", "new", "exemplars", "balanced", "reserved", "seen"]
PerBatch = Callable[[Tensor, Tensor], Sequence[Tensor]]  # from images [b, 3, size, size] and labels [b]


@dataclass
class Losses:
    """The result of one forward pass. The engine minimises the weighted sum of `terms`."""

    terms: dict[str, Tensor]
    weights: dict[str, float] = field(default_factory=dict)  # 1 where a term has none
    diagnostics: dict[str, Tensor] = field(default_factory=dict)  # logged only
    # For plug-ins: the trained extractor's pooled features, and the main head's raw logits.
    features: Tensor | None = None
    logits: Tensor | None = None

    def total(self) -> Tensor:
        weighted = [term * self.weights.get(name, 1) for name, term in self.terms.items()]
        return sum(weighted[1:], weighted[0])


@dataclass(frozen=True)
class Group:
    """Modules that share an optimiser. Its schedule is stretched to the length of the stage."""

    modules: Sequence[nn.Module]
    schedule: Schedule

    def __post_init__(self) -> None:
        self.schedule.validate(only=("optimizer", "decay"))


class BatchMeans(Protocol):
    def __call__(
        self, function: PerBatch, data: StageData = "new", *, augmented: bool = False, gradients: bool = False
    ) -> list[Tensor]:
        """Call `function` on each batch of an epoch, and return the mean of each of its results, in float64.

        Ranks share out the batches, so `function` must keep nothing itself. The method is in eval mode and in
        float32. With `gradients`, every parameter requires one. Without any image, the list is empty.
        """


def _without_images(function: PerBatch, data: StageData = "new", **_: bool) -> list[Tensor]:
    raise RuntimeError("This TaskData has no images to pass over.")


@dataclass(frozen=True)
class TaskData:
    """What a method may learn about the task's training images around a stage. All ranks see the same."""

    counts: Tensor  # [seen classes]: the images that each has in this task, exemplars for an old one
    new_labels: Tensor  # [n], of the new classes' images
    # From one or more extractors to their joined features [n, Σ width] of those images, without augmentation.
    new_features: Callable[..., Tensor]
    batch_means: BatchMeans = _without_images


class Labelled(NamedTuple):
    """Images as the features that a frozen classifier's head reads, sorted by class."""

    features: Tensor  # [n, width]
    labels: Tensor  # [n]
    groups: Tensor  # [n], a number that near copies share


class Fitted(NamedTuple):
    """What solving a head has found."""

    chosen: dict[str, float]  # such as λ
    left_out: Tensor | None  # [n, classes]: each image's logits from the head solved without its group


@dataclass(frozen=True)
class Stage:
    """One run of the step loop, with fresh optimisers. Modules outside `groups` are fixed, in eval mode."""

    name: str
    epochs: int
    groups: Sequence[Group]
    loss: Callable[[Batch], Losses]
    data: StageData = "all"  # a stage without any image is skipped
    views: int = 1
    # Fixed extractors whose features the loss reads. The feature bank may answer for `frozen` with another
    # view of the image; `teachers` always see the very view that is being trained on.
    frozen: Sequence[Extractor] = ()
    teachers: Sequence[Extractor] = ()
    # These run without gradients, and must write to parameters and buffers in place: a checkpoint holds
    # nothing else, and a captured step keeps reading the same memory.
    prepare: Callable[[TaskData], None] = lambda data: None
    before_epoch: Callable[[], None] = lambda: None
    conclude: Callable[[TaskData], None] | None = None  # after the last step

    def __post_init__(self) -> None:
        check_literals(self, Stage)


@dataclass(frozen=True)
class Recipe:
    """What the engine hands every method: makers of its modules, and its schedules."""

    new_extractor: Callable[..., Extractor]  # native_pooling=True: a timm model pools as in pretraining
    new_linear: Callable[[int, int], nn.Linear]
    first: Schedule
    later: Schedule
    corrects_bias: bool  # whether a method corrects its bias towards new classes as its paper does

    def schedule(self, task: Task) -> Schedule:
        return self.later if task.index else self.first


class Method(nn.Module, ABC):
    """Says how a model grows with each task, and which stages train it.

    All that must outlive a task is a submodule, a parameter or a buffer.
    A checkpoint is restored by calling `grow` and `finish` for each finished task, with no training between
    them, and then loading the weights. So neither may need data. A stage's `prepare` and `conclude` have it.
    """

    rule: Literal["head", "nme"] = "head"  # the prediction rule that the method's paper reports
    accepts_bank = False
    keeps_exemplars = True
    needs_rival_classes = False  # its loss sets only a task's own classes against each other
    keeps_features = False  # set by `ClosedForm`: the run keeps each image's features, and calls `fit`
    reserved_share = 0.0  # of each class's quota: images that only a stage on "reserved" data trains on
    capturable = True  # no loss reads a value on the CPU, so a step can be a CUDA graph
    # The dataclass that takes the keywords of `__init__`. A user's class may nest its own under this name.
    Settings: ClassVar[type[MethodSettings]] = MethodSettings

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        try:
            self.settings = self.Settings(**settings)
        except TypeError as error:
            raise UserError(f"Cannot build {type(self).__name__}: {error}") from error
        self.settings.validate_words()

    @abstractmethod
    def grow(self, task: Task) -> None:
        """Make the task's new modules. The engine seeds PyTorch before, and places them after."""

    @abstractmethod
    def stages(self, task: Task) -> list[Stage]:
        """Return the task's stages, in the order in which they train."""

    def first_task_signature(self) -> dict[str, Any] | None:
        """Name what sets the first task apart from plain cross-entropy on a linear head, with its settings.

        `run.start_from` shares a first task between methods whose signatures and stages are equal. With None,
        it tries both methods on a synthetic batch.
        """
        return None

    def fit(self, learnt: Labelled, held_out: Labelled | None) -> Fitted:
        """With `keeps_features`, after the stages: solve for the classes so far, and calibrate.

        Without `held_out` images it cross-validates, and returns the logits that it finds that way.
        """
        raise NotImplementedError

    def can_cross_validate(self) -> bool:
        """Return whether `fit` is all that learns from the images, so that it can leave some out exactly."""
        return False

    def finish(self, task: Task) -> None:
        """End the task. It runs after the last stage, before herding and evaluation."""

    def choose_exemplars(self, label: int, features: Tensor, count: int) -> Tensor | None:
        """Return the rows of one new class's `features` [n, width] to keep, or None to choose by herding.

        Give `count` rows or more, best first, since later tasks keep fewer. Only the first rank is asked.
        """
        return None

    @abstractmethod
    def classifier(self) -> Classifier:
        """Return the model that predicts, and whose features choose the exemplars."""

    def other_classifiers(self) -> dict[str, Classifier]:
        """Return further models to score after each task. Each gets a field of its name in the results."""
        return {}


class Expanding(Method):
    """A method whose main head reads the frozen extractors' features, then a new extractor's."""

    recipe: Recipe
    head: nn.Linear

    @property
    @abstractmethod
    def newest(self) -> Extractor: ...

    @abstractmethod
    def new_feature_head(self, task: Task) -> tuple[nn.Linear, int]:
        """Return the head that reads only the new features, and its first output for a new class."""
