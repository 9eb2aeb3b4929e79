"""Generates tables, the chart and the documentation figures from the saved results."""
