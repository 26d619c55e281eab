"""Works out when things happen: cron rules, durations and backoff. It uses no database."""
