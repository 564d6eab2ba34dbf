"""The report's `why` and `try`, from evidence."""
