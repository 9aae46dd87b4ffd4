"""Training receipts. Reading and comparing them needs no torch; running a script does."""
