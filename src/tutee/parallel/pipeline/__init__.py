"""The teacher-student pipeline: its partition, its schedule, its messages, and the plan that joins them."""
