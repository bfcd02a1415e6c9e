"""Space as the sandbox of agent and evaluation frameworks: a module for each, over the public SDK.

Each module needs its framework, which the extra of that name installs. This package imports none of them.
"""
