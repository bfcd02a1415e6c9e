"""The native API's request and response bodies."""
