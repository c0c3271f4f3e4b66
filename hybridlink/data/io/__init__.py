"""This package reads rows from files and from the Hub."""
