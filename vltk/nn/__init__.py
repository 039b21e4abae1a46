"""The parts that every system is built from."""
