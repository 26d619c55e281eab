"""What task authors use. Read the first three modules in this order.

`decorator` has `@background_task` and `enqueue_many`.
`wrapper` has `BackgroundTask`, which the decorator returns: `using`, `prepare` and `enqueue`.
`definition` has `Definition`, which is what the registry and the worker know of a task.

`methods` handles tasks that are declared in a class, `callables` reads signatures, `keys` fills
in key templates, and `queues` pauses queues. The options are declared in `django_bgtasks.options`.
"""
