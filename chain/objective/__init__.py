"""The LF-MMI objective."""
