"""`python -m trainer` is the `dreamfleet` command."""

from .cli import main

raise SystemExit(main())
