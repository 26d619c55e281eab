"""Uses the admin as a browser without scripts would: it posts only what a page's forms hold."""

from functools import cached_property
from html import unescape
from html.parser import HTMLParser
from itertools import count

from django.contrib.auth.models import Permission, User
from django.test import Client
from django.utils.html import strip_tags

ROOT = "/admin/django_bgtasks/"
SURE = "Yes, I’m sure"  # noqa: RUF001
_user_numbers = count(1)


class Page(HTMLParser):
    def __init__(self, visitor, response):
        super().__init__()
        self.visitor, self.status = visitor, response.status_code
        self.path, self.html = response.request["PATH_INFO"], response.content.decode()
        self.links, self.buttons, self.boxes, self.fields = [], [], {}, {}
        self._form = self._open = None
        self.feed(self.html)

    @cached_property
    def text(self):
        return " ".join(unescape(strip_tags(self.html)).split())

    def handle_starttag(self, tag, attrs):
        attrs = dict(attrs)
        if tag == "form":
            self._form = {"action": attrs.get("action", self.path), "data": {}}
        elif tag == "input" and attrs["type"] == "hidden":
            self._form["data"].setdefault(attrs["name"], []).append(attrs.get("value", ""))
        elif tag == "input" and attrs.get("name") == "task":
            self.boxes[int(attrs["value"].split(":")[0])] = attrs["value"]
        elif tag == "a":
            self.links.append(attrs["href"])
        elif tag in ("button", "textarea", "label"):
            self._open = attrs | {"form": self._form, "text": ""}

    def handle_data(self, data):
        if self._open is not None:
            self._open["text"] += data

    def handle_endtag(self, tag):
        if tag in ("button", "textarea", "label"):
            element, self._open = self._open, None
            text = element["text"] = element["text"].strip()
            if tag == "button":
                self.buttons.append(element)
            elif tag == "label":
                self._label = text
            else:
                self.fields[self._label] = element["name"]
                self._form["data"][element["name"]] = text.replace("\n", "\r\n")

    def offers(self, label):
        return any(button["text"] == label for button in self.buttons)

    def press(self, label, *, tick=(), typing=None, **extra):
        button = next(button for button in self.buttons if button["text"] == label)
        data = button["form"]["data"] | extra
        data |= {self.fields[name]: text for name, text in (typing or {}).items()}
        if tick:
            data["task"] = [self.boxes[task.pk] for task in tick]
        if "name" in button:
            data[button["name"]] = button["value"]
        response = self.visitor.client.post(button["form"]["action"], data, follow=True)
        return Page(self.visitor, response)


class Visitor:
    """A member of staff with these permissions, or without any named, a superuser."""

    def __init__(self, *codenames, root=ROOT):
        name = f"user{next(_user_numbers)}"
        self.user = User.objects.create(username=name, is_staff=True, is_superuser=not codenames)
        self.user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        self.client, self.root = Client(enforce_csrf_checks=True), root
        self.client.force_login(self.user)

    def open(self, path=""):
        url = path if path.startswith("/") else self.root + path
        return Page(self, self.client.get(url, follow=True))

    def task(self, task):
        return self.open(f"task/{task.pk}/change/")
