"""The query sessions: entry states, acquire and release, sizing and maintenance."""
