"""Decides who moves which data when, before any tile has a layout."""
