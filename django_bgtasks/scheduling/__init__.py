"""When things happen: cron rules, durations and backoff. Nothing here uses the database."""
