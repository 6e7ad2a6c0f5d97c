"""What can be done with a finished dataset besides feeding it: checking, exporting, looking."""
