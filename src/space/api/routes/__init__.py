"""The native API's routes, one module for each resource."""
