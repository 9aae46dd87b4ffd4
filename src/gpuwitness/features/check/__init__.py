"""Challenges to an untrusted host, and the verdicts that their answers support."""
