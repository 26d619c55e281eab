"""Runs a project's Celery tasks, as the broker and the result back end `bgtasks://`.

Celery does the calling, the canvas and the tracing. This package stores its messages as ordinary
tasks, and hands them back to its tracer. Only a project that uses Celery imports the modules here.

    .delay() ─▶ transport ─▶ messages ─▶ a row ─▶ tasks ─▶ attempts ─▶ Celery's tracer
                    └▶ control                                           └▶ results, chords
"""
