"""The `structdrop` command. Nothing here is imported with the package."""
