"""`python -m minidet` is `minidet`."""

import sys

from minidet.commands import main

if __name__ == "__main__":
    sys.exit(main())
