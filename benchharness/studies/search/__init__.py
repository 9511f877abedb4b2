"""One search: from its results so far to its next points."""
