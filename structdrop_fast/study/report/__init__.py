"""The measures of a run, and their tables, figures, page and CSV rows."""
