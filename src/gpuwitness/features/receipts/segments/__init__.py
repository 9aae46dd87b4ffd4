"""Long runs: saved states, audits of segments, and resuming. docs/long-runs.md has the argument."""
