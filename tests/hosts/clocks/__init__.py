"""A project whose tests move the clock, with time-machine and with freezegun."""
