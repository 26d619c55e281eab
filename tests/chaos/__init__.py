"""The chaos run: `python -m tests.chaos --help`."""

# The limits that the tasks declare and the audit holds them to, each per key.
CONCURRENCY = 2
STARTS_A_SECOND = 8
# How many items a resuming task loops over.
ITEMS = 6

# Seconds from a new leader's first possible commit until every host starts tasks again.
RESUME_WITHIN = 5

# The faults, by where they can strike.
ANYWHERE = [
    "kill-child",
    "kill-supervisor",
    "deploy",
    "poison",
    "freeze-child",
    "freeze-host",
    "large-arguments",
    "no-connections",
]
OF_A_PAIR = ["crash-database", "fail-over"]
UNDER_PATRONI = ["switch-over", "kill-leader", "cut-off-leader"]
THROUGH_A_PROXY = ["cut", "lose-replies", "black-hole"]
BETWEEN_HOSTS = ["partition"]
