"""Other engines, for the scripts that compare. Their libraries are installed by hand, and loaded on use."""
