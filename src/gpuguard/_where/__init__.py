"""Where something happened: the user's line, the module's name in its model, and the rank."""
