"""What the user asked for. Knows nothing of how calls are intercepted."""
