"""Limits on edits, searches and reads by line. `bin/docs` adds them to docs/limits.md."""

MIB = 1024 * 1024

# --- File tools

MAX_EDITED_BYTES = 32 * MIB
"""A file, before and after an edit."""
MAX_EDIT_TEXT_BYTES = MIB
"""An edit's old or new text."""
REMEMBERED_EDITS = 256
"""A sandbox's latest edits whose repeats are recognized, at least."""
DEFAULT_LINES = 2000
"""Lines in a read, by default."""
MAX_LINES = 100_000
"""Lines in a read."""
MAX_LINES_BYTES = 4 * MIB
"""The size of those lines."""
MAX_COUNTED_CHARS = 64 * MIB
"""How far a read goes on after its last line, to count the file's lines."""
LINES_TIMEOUT_S = 45
"""The time to reach a line."""
DEFAULT_RESULTS = 1000
"""A search's paths or matches, by default."""
MAX_RESULTS = 10_000
"""A search's paths or matches."""
MAX_RESULT_BYTES = 8 * MIB
"""The size of a search's results."""
MAX_CONTEXT_LINES = 20
"""Lines of context on each side of a match."""
MAX_SHOWN_CHARS = 2000
"""The part of a line that `grep` returns."""
MAX_SEARCHED_LINE_CHARS = 8 * MIB
"""A line that `grep` searches. It reports a longer one as skipped."""
MAX_SKIPPED_PATHS = 100
"""Skipped paths that a search names. It counts the others."""
MAX_SEARCH_MEMORY_BYTES = 192 * MIB
"""A search's memory, and never over a quarter of the sandbox's."""
DEFAULT_SEARCH_S = 30
"""A search's time, by default."""
MAX_SEARCH_S = 90  # The SDK gives up on a server that is silent for much longer.
"""A search's time."""
MAX_PATTERN_BYTES = 4096
"""A regular expression, or a pattern to exclude."""
MAX_PATTERNS = 1024
"""Globs or patterns to exclude in one call, after their braces are expanded."""
MAX_IGNORE_FILE_BYTES = MIB
"""A `.gitignore`."""
MAX_GIT_INDEX_BYTES = 256 * MIB
"""A repository's index, which says what git tracks although it is ignored."""
