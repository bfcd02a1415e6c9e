"""Organizations, their keys, what they may use, and the record of what they did."""
