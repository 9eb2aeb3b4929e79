"""What the components of one open client share: its tasks, events and log."""
