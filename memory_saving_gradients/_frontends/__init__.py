"""The ways in. They share one planner and one rewriter, through `core`."""
