"use strict";
// Keeps a double-click, or the Back button, from sending a form twice.
{
  // A page that answered a POST is now fetched with a GET when the user comes back to it.
  history.replaceState(history.state, "");

  const sending = () => document.querySelector("form[aria-busy]");
  const release = () => sending()?.removeAttribute("aria-busy");
  addEventListener("pageshow", release);

  // On the window, so as to run after any listener that may stop the form.
  addEventListener("submit", (event) => {
    if (event.defaultPrevented || event.target.method !== "post") return;
    if (sending()) return event.preventDefault();
    event.target.setAttribute("aria-busy", "true");
    // The page stays if the user stops it from loading.
    setTimeout(release, 30000);
  });

  // The second click may land on the next page, where another button has taken this one's place.
  addEventListener("click", (event) => {
    if (event.detail > 1 && event.target.closest("form[method=post] [type=submit], form[method=post] button")) {
      event.preventDefault();
    }
  });
}
