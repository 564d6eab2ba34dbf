"""`why` and `try`, from evidence gathered after a hit. With no evidence, there is no `why`."""
