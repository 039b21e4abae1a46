"""The stages as plain functions: each takes paths and options, and returns its artifact's path."""
