"""The program in the jail. It runs from a copy, so it imports only itself and the standard library."""
