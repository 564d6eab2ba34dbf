"""Bundles: one file for a fault, which holds what it takes to see it again elsewhere."""
