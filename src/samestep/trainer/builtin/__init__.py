"""The hooks of `samestep.hooks`. Names and arguments are ModelScope's, where it has the hook."""
