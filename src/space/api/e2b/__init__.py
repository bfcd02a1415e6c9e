"""The E2B-compatible API, on top of Space's services. docs/e2b.md lists the differences."""
