"""This package evaluates models, reads their thoughts and reports on runs."""
