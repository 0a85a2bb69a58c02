"""Plans and schedules matmuls, convolutions and attention for a CPU. Start at `plan.py`."""
