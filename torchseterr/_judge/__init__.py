"""After a hit: which category, whose fault, and whether to report it now, later or never."""
