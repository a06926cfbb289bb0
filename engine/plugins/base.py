"""A plug-in is a method that wraps another, its host, and rewrites the host's stages."""

from cpns.engine.methods.base import Method
from cpns.engine.models.heads import Classifier
from cpns.pipelines.scenario import Task


class Plugin(Method):
    def __init__(self, host: Method) -> None:
        super().__init__()
        self.host = host
        self.rule, self.accepts_bank = host.rule, host.accepts_bank

    def grow(self, task: Task) -> None:
        self.host.grow(task)

    def finish(self, task: Task) -> None:
        self.host.finish(task)

    def classifier(self) -> Classifier:
        return self.host.classifier()
