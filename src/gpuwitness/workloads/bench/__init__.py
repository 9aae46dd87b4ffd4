"""What a benchmark runs."""
