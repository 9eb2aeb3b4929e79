"""Statements and transactions: retries, and the outcome that each call reports."""
