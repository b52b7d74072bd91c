"""Files that other programs, or modflow itself, read back."""
