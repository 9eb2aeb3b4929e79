"""Client options, DSN parsing and TLS options."""
