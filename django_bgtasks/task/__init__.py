"""What task authors touch: `@background_task`, and the functions that it registers."""
