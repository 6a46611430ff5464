"""Loops whose backward pass replays them, a segment at a time."""
