"""Comparisons and HTML reports."""
