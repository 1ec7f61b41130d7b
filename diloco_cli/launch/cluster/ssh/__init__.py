"""`platform=ssh`: machines that have nothing but an SSH server and a Python."""
