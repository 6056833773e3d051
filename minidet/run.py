"""`python -m minidet.run` is `minidet run`."""

import sys

from minidet.commands import main

if __name__ == "__main__":
    sys.exit(main(["run", *sys.argv[1:]]))
