"""What the card and the verifier must agree on in a reading. A change needs a new version."""

READING_VERSION = 2
"""Stored as a reading's `probe`."""
BLOCKS = 4096
LATENCY_BINS = 32
KEPT_ADDRESSES = 64
MARKS = 10
FRACTION = 16
"""Every mean is sent in 16 bits, as a count of sixteenths."""
