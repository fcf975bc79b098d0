"""`python -m bytesched` is the `bytesched` command."""

import sys

from bytesched.cli import main

sys.exit(main())
