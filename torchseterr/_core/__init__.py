"""What every phase shares: screens, values, origins and marks, and the evidence for a verdict."""
