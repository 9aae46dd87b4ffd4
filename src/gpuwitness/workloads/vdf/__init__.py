"""Chains of squarings, which cannot be spread over cores."""
