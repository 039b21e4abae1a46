"""HTTP for lists that strangers wrote: bounded, polite, and kept out of the user's own network."""
