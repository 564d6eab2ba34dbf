"""Torch calls: how they are intercepted (`mode`), and their verdict (`verdict`)."""
