from django.urls import path

from example_project.library import views

app_name = "library"

urlpatterns = [
    path("", views.home, name="home"),
    path("tasks/<int:pk>/", views.task, name="task"),
    path("email/", views.email, name="email"),
    path("cleanup/", views.cleanup, name="cleanup"),
    path("reports/", views.request_report, name="request_report"),
    path("reports/<int:pk>/", views.report, name="report"),
    path("reports/<int:pk>/download/", views.download_report, name="download_report"),
    path("export/", views.export, name="export"),
    path("summary/", views.summary, name="summary"),
    path("prices/", views.prices, name="prices"),
    path("stocktake/", views.stocktake, name="stocktake"),
    path("reserve/", views.reserve, name="reserve"),
    path("tasks/<int:pk>/collect/", views.collect, name="collect"),
    path("campaign/", views.campaign, name="campaign"),
    path("drop-file/", views.drop_file, name="drop_file"),
]
