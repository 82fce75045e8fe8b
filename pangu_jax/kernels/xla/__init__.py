"""The plain definitions, and the forms of them that XLA runs fastest on any device."""
