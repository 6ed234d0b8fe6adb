"""Questions about a kernel. Nothing here changes the IR."""
