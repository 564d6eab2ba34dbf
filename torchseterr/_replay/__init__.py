"""Units, which run unchecked and are replayed after a hit: compiled graphs and models."""
