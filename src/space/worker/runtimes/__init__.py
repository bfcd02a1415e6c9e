"""The runtimes. Outside this package, only set-up and the benchmark know one from another."""
