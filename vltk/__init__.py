"""From a list of URLs to a scored vision-language model."""

__version__ = "0.1.0"
