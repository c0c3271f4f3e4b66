"""This package compares runs and writes HTML reports."""
