"""What every test and benchmark under e2e/ is written with. See README.md."""
