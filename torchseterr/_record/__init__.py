"""Collects events and ranges over a run, and writes them as a table, JSON or a page."""
