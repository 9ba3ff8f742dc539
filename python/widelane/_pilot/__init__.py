"""`widelane pilot`. `command` runs the user's program, inside which `agent` watches or acts."""
