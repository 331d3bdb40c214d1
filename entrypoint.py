#!/usr/bin/env python3
"""The `dreamfleet` command, for containers and for checkouts that are not installed."""

from trainer.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
