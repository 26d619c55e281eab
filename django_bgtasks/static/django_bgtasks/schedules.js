"use strict";
// Previews a schedule's next runs while its rule is typed. The form works without this file.
{
  const preview = document.getElementById("bgt-next-runs");
  const form = document.getElementById("schedule_form");
  const timing = form.elements.cron?.closest("fieldset");
  let timer, request;

  async function show() {
    request?.abort();
    const { signal } = (request = new AbortController());
    const body = new URLSearchParams(new FormData(form));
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

  timing?.addEventListener("input", () => {
    clearTimeout(timer);
    timer = setTimeout(show, 250);
  });
  if (timing && form.querySelector(".errornote")) show();
}
