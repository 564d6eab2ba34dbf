"""Updates: how they are intercepted (`updates`), their verdict (`verdict`), and `skip`."""
