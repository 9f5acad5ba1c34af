"""Tool calls as text: each family's format, and how to show, enforce and read it."""
