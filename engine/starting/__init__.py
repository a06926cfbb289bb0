"""The ways to start a run: anew, from its own folder, or with more classes than a finished one."""
