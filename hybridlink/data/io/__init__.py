"""Reading records from files and from the Hub."""
