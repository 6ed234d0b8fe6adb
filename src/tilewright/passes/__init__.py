"""Rewrites of the tile IR that suit every target."""
