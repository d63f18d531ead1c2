"""Starts programs with and without gpuslice, talks to them, and watches the card from outside."""
