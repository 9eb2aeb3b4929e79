"""Benchmarks of this library and its peers. benchmarks/README.md explains how to run them."""
