"""Tells from a statement's text whether it may leave something in its database session."""

import re

# Any statement that begins otherwise is in doubt: SET, CREATE, LISTEN, PRAGMA, CALL and so on.
_ORDINARY = re.compile(
    r"""[\s(]*(?:$|select|insert|update|delete|with|merge|replace|values|show|explain|execute
    |savepoint|release|rollback|begin|commit|notify|set\s+(?:local|transaction|constraints)\s)""",
    re.VERBOSE,
)
_LITERALS_AND_COMMENTS = re.compile(r"'[^']*'|\"[^\"]*\"|--[^\n]*|/\*.*?\*/", re.DOTALL)
# What an ordinary statement can leave: a lock, a setting, a temporary table or a MySQL variable.
_LASTING = re.compile(
    r"""advisory_lock|get_lock\s*\(|into\s+(?:(?:local\s+)?temp(?:orary)?\s|@)|@\w+\s*:=
    |set_config\s*\((?!(?:(?!set_config).)*,\s*true\s*\))""",
    re.VERBOSE | re.DOTALL,
)


def may_change_session(sql: str) -> bool:
    """Return False for the ORM's statements, and for all that lasts only for a transaction."""
    sql = sql.lower()
    # These are far quicker than a pattern, and settle it for the ORM's statements.
    is_suspect = ";" in sql or "@" in sql or "_lock" in sql or "set_config" in sql
    selects_into = "into" in sql and not sql.startswith("insert")
    if not (is_suspect or selects_into) and _ORDINARY.match(sql):
        return False
    sql = _LITERALS_AND_COMMENTS.sub(" ", sql)
    return bool(_LASTING.search(sql)) or not all(map(_ORDINARY.match, sql.split(";")))
