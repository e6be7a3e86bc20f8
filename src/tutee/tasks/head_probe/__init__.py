"""Measuring backbones by a quick fit of a task's own head, for `tutee eval` and while a run trains."""
