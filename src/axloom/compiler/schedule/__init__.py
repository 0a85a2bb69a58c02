"""Schedules: which loops a kernel has, and which of them its tensors share."""
