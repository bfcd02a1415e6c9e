"""What E2B's SDKs expect, translated onto Space's own services. docs/e2b.md has the differences."""
