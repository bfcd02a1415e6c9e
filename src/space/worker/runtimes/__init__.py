"""The runtimes. No code outside this package knows one from another."""
