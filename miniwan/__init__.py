"""A miniature Wan, its world and that world's oracles: the demo's model, and the test bed."""
