"""How the queue talks to its database, with all that differs from one database to another."""
