"""Bytes in, named arrays and plain records out. Nothing in a file is ever imported or called."""
