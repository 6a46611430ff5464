"""Regions: stretches of the forward pass that are recomputed under stock gradients."""
