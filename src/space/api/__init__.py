"""The HTTP server: the management routes, beside the data plane's."""
