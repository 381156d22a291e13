"""`python -m ibpbench`."""

from ibpbench.suite.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
