import sys

from ...base.console import setup_logging
from ...base.errors import Failure
from . import main

setup_logging()
try:
    sys.exit(main(sys.argv[1:]))
except Failure as failure:
    print(f"dreamfleet: {failure}", file=sys.stderr)
    sys.exit(failure.exit_code)
