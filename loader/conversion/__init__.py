"""Sources → a dataset: planning here in the driver, and the tasks that Ray runs.

read files → number positions → deduplicate (if asked) → shuffle → write shards → publish
"""
