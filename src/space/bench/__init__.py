"""`space bench`: each figure beside its floor, measured in one run."""
