"""The public client classes, and their startup and shutdown."""
