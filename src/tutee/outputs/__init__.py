"""The run folder, loggers and exports."""
