"""Other machines, through the system's OpenSSH, so that the user's config, keys, jump hosts and known hosts apply."""
