"""Many hosts from one small machine."""
