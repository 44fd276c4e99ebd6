"""`python -m structdrop_fast`, the same as `structdrop`."""

import sys

from .study._cli import main

if __name__ == "__main__":
    sys.exit(main())
