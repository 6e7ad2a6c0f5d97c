"""`board-loader convert` as a Ray job, with the same flags:

ray job submit --working-dir . -- python -m jobs.convert SOURCE DEST
"""

import sys

from loader.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["convert", *sys.argv[1:]]))
