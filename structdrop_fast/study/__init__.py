"""The `structdrop` command, and `report`, which is all of this that is imported with the package.

Each part imports only from those before it: storage, data, training, report, commands, _cli.
"""
