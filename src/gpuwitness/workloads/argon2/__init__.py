"""Memory-hard hashes."""
