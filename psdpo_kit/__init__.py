"""Plumbing for the three scripts. `train`, `label` and `evaluate` stand on `wan` and `core`."""
