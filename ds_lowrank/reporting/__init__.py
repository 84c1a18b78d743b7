"""User-facing output: log lines, tables, the live display and the HTML report."""
