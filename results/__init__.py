"""The shipped experiments' saved runs, and what turns them into docs/results.md."""
