"""Cheap tests of whether a call needs a closer look. They run on the tensor's own device."""
