"""What is known of each torch function, apart from any one call of it."""
