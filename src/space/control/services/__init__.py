"""The rules for each resource, shared by the native API, the E2B edge and builds."""
