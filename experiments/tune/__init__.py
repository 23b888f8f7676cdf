"""task=tune: the search for the fastest settings, in this engine or in another's server."""
