"""Games from a program: `Writer`."""
