"""`board-loader bench`: the feed, its stages and the machine's limits, measured in one run."""
