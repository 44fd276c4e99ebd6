"""The `structdrop` command. Nothing here is imported with the package.

Each part imports only from those before it: storage, data, training, report, commands, _cli.
"""
