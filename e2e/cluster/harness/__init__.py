"""What the cluster tests are written with."""
