"""Backward passes: how they are intercepted (`engine`), and a node's verdict (`verdict`)."""
