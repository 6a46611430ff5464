"""Reads TensorFlow graphs into problems for the planner, and rewrites them by its schedules."""
