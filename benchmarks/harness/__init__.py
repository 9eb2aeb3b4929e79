"""Runs benchmark cases: servers, worker processes, rounds and saved results."""
