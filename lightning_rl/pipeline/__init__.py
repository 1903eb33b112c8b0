"""One rank's path for data, and the settings that shape it."""
