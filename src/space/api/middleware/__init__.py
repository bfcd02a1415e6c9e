"""Code that runs before and around every route."""
