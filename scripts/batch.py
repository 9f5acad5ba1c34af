"""`infire batch`, as a script: python scripts/batch.py -i IN -o OUT."""

import sys

from infire_serve.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "batch")
    sys.exit(main())
