site_name: django-bgtasks
strict: true
hooks: [docs/root_pages.py]
exclude_docs: |
  *.py
  __pycache__/
not_in_nav: /benchmarks.md  # Performance leads to it.
watch: [README.md, CHANGELOG.md]

theme:
  name: mkdocs
  color_mode: auto
  user_color_mode_toggle: true

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Start:
      - Overview: index.md
      - tutorial.md
      - example_project.md
      - celery.md
      - migrating.md
  - Write tasks:
      - tasks.md
      - arguments.md
      - failures.md
      - schedules.md
      - limits.md
      - long-tasks.md
      - waiting.md
      - workflows.md
      - progress.md
      - pollers.md
      - middleware.md
      - testing.md
  - Run them:
      - worker.md
      - deployment.md
      - admin.md
      - monitoring.md
      - embedding.md
  - Look up:
      - settings.md
      - command-line.md
      - rest-api.md
      - django.tasks: django-tasks.md
      - changelog.md
  - Understand:
      - promises.md
      - performance.md
      - architecture.md
      - contributing.md
