"""The DreamBooth paper's evaluation. It lives in the package, so that an installed copy has it too."""

import sys

from trainer import cli

if __name__ == "__main__":
    sys.exit(cli.main(["quality", *sys.argv[1:]]))
