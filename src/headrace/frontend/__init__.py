"""Everything between a caller and the engine's socket. The server, `Engine` and the command line all go through it."""
