"""The data plane: streams between clients and guests. No output passes through the database."""
