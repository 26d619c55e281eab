"""A project that calls `sentry_sdk.init()`, and does nothing else for Sentry."""
