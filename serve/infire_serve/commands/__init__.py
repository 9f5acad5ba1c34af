"""One module for each command. `register(subparsers)` adds its parser and sets `run(arguments)`.

Every module here is imported for `--help`, so each imports its heavy parts inside `run`.
"""
