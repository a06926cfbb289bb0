"""Which images a run keeps from task to task."""
