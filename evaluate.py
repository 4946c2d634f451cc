"""The same as `stratadet evaluate`."""

import sys

from detection.cli import main

if __name__ == "__main__":
    sys.exit(main(["evaluate", *sys.argv[1:]]))
