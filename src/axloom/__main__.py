"""`python -m axloom` is the `axloom` command."""

from axloom.cli.main import main

raise SystemExit(main())
