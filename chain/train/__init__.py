"""The training step, stages, schedules, checkpoints and parallel jobs."""
