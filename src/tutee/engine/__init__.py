"""The trainer, optimisers, schedules and checkpoints."""
