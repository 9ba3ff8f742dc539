"""`widelane pilot`. `command` runs the user's program, and `agent` runs inside that program."""
