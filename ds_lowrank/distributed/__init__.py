"""Process groups, launchers, signal handling and hang detection."""
