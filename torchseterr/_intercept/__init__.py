"""Sees every call, autograd node, optimizer update and compiled graph, and hands them on."""
