"""This benchmark times one agent on each stack that can run its export."""
