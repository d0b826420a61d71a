"""One module for each `roost` command, with `add_arguments(parser)` and `run(args)`."""
