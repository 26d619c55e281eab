"""Lays out a task's dependencies as boxes in columns, each to the right of those it needs."""

from collections import defaultdict
from typing import NamedTuple

from django_bgtasks.models import Task
from django_bgtasks.store.reports.lineage import Lineage

BOX_WIDTH, BOX_HEIGHT = 168, 46
_COLUMN, _ROW, _MARGIN = BOX_WIDTH + 44, BOX_HEIGHT + 12, 2


class Box(NamedTuple):
    """Holds a task and the position of its top left corner."""

    task: Task
    x: int
    y: int


class Graph(NamedTuple):
    """Holds all that the template needs to draw the SVG."""

    width: int
    height: int
    boxes: list[Box]
    # The SVG path of each arrow, and the status of the task that it starts from.
    arrows: list[tuple[str, str]]
    box_width: int = BOX_WIDTH
    box_height: int = BOX_HEIGHT


def draw(lineage: Lineage) -> Graph:
    depth = {task.pk: 0 for task in lineage.tasks}
    edges = [edge for edge in lineage.edges if edge[0] in depth and edge[1] in depth]
    # A parent is older than its dependant, so in order of ids its depth is already final.
    for parent, dependant in edges:
        depth[dependant] = max(depth[dependant], depth[parent] + 1)
    # Then each parent moves right, up to its nearest dependant.
    for parent in sorted({parent for parent, _ in edges}, reverse=True):
        depth[parent] = min(depth[end] for start, end in edges if start == parent) - 1
    columns = defaultdict(list)
    for task in lineage.tasks:
        columns[depth[task.pk]].append(task)
    rows = max(map(len, columns.values()), default=0)
    boxes = {
        task.pk: Box(
            task, _MARGIN + column * _COLUMN, _MARGIN + (2 * row + rows - len(tasks)) * _ROW // 2
        )
        for column, (_, tasks) in enumerate(sorted(columns.items()))
        for row, task in enumerate(tasks)
    }
    return Graph(
        width=(len(columns) - 1) * _COLUMN + BOX_WIDTH + 2 * _MARGIN,
        height=(rows - 1) * _ROW + BOX_HEIGHT + 2 * _MARGIN,
        boxes=list(boxes.values()),
        arrows=[(_arrow(boxes[a], boxes[b]), boxes[a].task.status) for a, b in edges],
    )


def _arrow(start: Box, end: Box) -> str:
    x, y, end_y = start.x + BOX_WIDTH, start.y + BOX_HEIGHT // 2, end.y + BOX_HEIGHT // 2
    middle = (x + end.x) // 2
    return f"M{x} {y}C{middle} {y} {middle} {end_y} {end.x} {end_y}m-5 -4l5 4l-5 4"
