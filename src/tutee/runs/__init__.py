"""What a run writes and shows: its folder, checkpoints, summary, logs, verdict and report."""
