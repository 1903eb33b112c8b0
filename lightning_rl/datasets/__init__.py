"""Reading logged episodes: tables, Minari's datasets and the user's own."""
