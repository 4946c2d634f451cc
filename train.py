"""The same as `stratadet train`."""

from detection.cli import script

if __name__ == "__main__":
    script("train")
