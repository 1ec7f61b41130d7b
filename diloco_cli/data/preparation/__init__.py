"""From a source to the tokens in the cache, with what a user should know before a run is spent on them."""
