"""The commands that make or read a run's folder, each in a file of its name, and the set-up they share."""
