"""Makes zero times an infinite or undefined value zero in derivatives of elementwise ops."""
