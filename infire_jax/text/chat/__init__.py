"""Turns a conversation into a prompt, such that the template shows all of it and its text stays text."""
