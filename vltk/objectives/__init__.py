"""Corruptions and losses."""
