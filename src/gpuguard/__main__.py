import sys

from ._cli import main as _main

if __name__ == "__main__":
    sys.exit(_main())
