"use strict";
// Adds to a schedule's form a preview of its runs, a search for zones, calendars, and a guard for
// unsaved edits. The form works without this file.
{
  const preview = document.getElementById("bgt-next-runs");
  const form = document.getElementById("schedule_form");
  const timing = form.elements.cron?.closest("fieldset");
  const texts = form.closest(".bgt-schedule").dataset;
  const zone = form.elements.timezone;
  const values = () => new URLSearchParams(new FormData(form));
  const create = (tag, properties) => Object.assign(document.createElement(tag), properties);
  const wasRefused = Boolean(form.querySelector(".errornote"));
  let timer, request;

  async function show() {
    request?.abort();
    const { signal } = (request = new AbortController());
    const body = values();
    try {
      const response = await fetch(preview.dataset.url, { method: "POST", body, signal, redirect: "error" });
      if (!response.ok) throw new Error(response.statusText);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      preview.replaceChildren(...page.body.childNodes);
    } catch {
      // Do not leave the runs of an earlier rule on show.
      if (!signal.aborted) preview.replaceChildren();
    }
  }

  function addZoneSearch() {
    const fold = (text) => text.normalize("NFD").replace(/[^a-z0-9+]/gi, "").toLowerCase();
    const options = [...zone.options];
    const search = create("input", { type: "search", placeholder: texts.searchZones, ariaLabel: texts.searchZones });
    search.addEventListener("keydown", (event) => event.key === "Enter" && event.preventDefault());
    search.addEventListener("input", () => {
      const [typed, chosen] = [fold(search.value), zone.selectedOptions[0]];
      const found = options.filter((option) => fold(option.value).includes(typed));
      const exact = found.find((option) => fold(option.value) === typed);
      zone.replaceChildren(...(found.length ? found : [chosen]));
      zone.value = (exact ?? (found.includes(chosen) ? chosen : found[0]) ?? chosen).value;
    });
    zone.after(search);
  }

  function addCalendarAndZone(input) {
    const calendar = create("input", { type: "datetime-local", className: "bgt-calendar", tabIndex: -1, title: texts.pickTime });
    calendar.addEventListener("focus", () => (calendar.value = input.value));
    calendar.addEventListener("input", () => (input.value = calendar.value.replace("T", " ")));
    const label = create("span", { textContent: zone.value });
    timing.addEventListener("input", () => (label.textContent = zone.value));
    const row = create("span", { className: "bgt-time-row" });
    input.before(row);
    row.append(input, calendar, label);
  }

  if (timing) {
    addZoneSearch();
    form.querySelectorAll(".bgt-time").forEach(addCalendarAndZone);
    timing.addEventListener("input", () => {
      clearTimeout(timer);
      timer = setTimeout(show, 250);
    });
    if (wasRefused) show();

    const saved = String(values());
    document.getElementById("bgt-status")?.addEventListener("submit", (event) => {
      const isEdited = wasRefused || String(values()) !== saved;
      if (isEdited && !confirm(event.target.dataset.unsaved)) event.preventDefault();
    });
  }
}
