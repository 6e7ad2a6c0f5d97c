"""Other loaders, each set up as well as we know how, for `jobs.bench_peers`.

A peer's module has `write(sample, folder, compact)` and `epoch(folder, compact, workers)`. The
plain variant stores int8 (8, 15, 15) boards, one record a position. The compact one stores move
lists, in blocks wherever a record has a cost. `epoch` yields shuffled uint8 (B, width) rows, which
`work` turns into planes. Most import nothing of ours, and can run in another environment.
"""
