"""One module a command. Each has `register(app)` and imports torch only when it runs."""
