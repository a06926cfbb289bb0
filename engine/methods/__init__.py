"""How a model grows, which stages a task has, and each stage's loss."""
