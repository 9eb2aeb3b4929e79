"""A mixed workload under random faults, checked against the database: see docs/how-to/soak.md."""
