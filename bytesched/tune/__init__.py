"""Learns from a trace: where the time went, and what other settings or clusters would give."""
