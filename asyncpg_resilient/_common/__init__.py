"""Errors, public values and small utilities that depend on no other layer."""
