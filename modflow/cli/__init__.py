"""The `modflow` command."""
