import argparse
from collections.abc import Callable

# command(name, purpose, run) adds a subcommand, whose options become the keywords of `run`.
Command = Callable[[str, str, Callable[..., None]], argparse.ArgumentParser]
