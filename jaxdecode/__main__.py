"""`python -m jaxdecode`."""

import sys

from _jaxdecode_command import main

if __name__ == "__main__":
    sys.exit(main())
