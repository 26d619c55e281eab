from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.urls import include, path
from django.views.generic import RedirectView

urlpatterns = [
    path("", include("example_project.library.urls")),
    path("login/", LoginView.as_view(template_name="library/login.html"), name="login"),
    path("logout/", LogoutView.as_view(next_page="login"), name="logout"),
    path("admin/", admin.site.urls),
    path("bgtasks/", include("django_bgtasks.urls")),
    path("api/v1/", include("django_bgtasks.api.urls")),
    path("favicon.ico", RedirectView.as_view(url="/static/library/icon.svg")),
]
