"""Protects a training step at almost no cost, and runs it again to name a fault."""
