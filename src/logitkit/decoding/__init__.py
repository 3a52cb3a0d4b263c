"""Decoding methods, written once for every Engine."""
