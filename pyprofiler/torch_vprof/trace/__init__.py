"""The trace format and its reader. docs/format.md is the specification."""
