"""Where a call was made: its line, its module, and whose code it is."""
