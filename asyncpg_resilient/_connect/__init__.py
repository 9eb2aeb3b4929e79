"""Opening sessions, reconnecting, topology, and detecting stalled sessions."""
