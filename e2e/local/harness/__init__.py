"""What the tests share: simulated machines, runs on them, and processes that take commands."""
