"""Every patch, and when it comes and goes."""
