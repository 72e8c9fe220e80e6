"""Finding, probing and decoding media."""
