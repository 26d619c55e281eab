from django_tasks import task


@task()
def update_index(page_id):
    return f"indexed {page_id}"


@task(takes_context=True, queue_name="media")
async def resize(context):
    return context.attempt
