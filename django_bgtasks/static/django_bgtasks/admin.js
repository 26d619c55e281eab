"use strict";
// Adds live refreshing, "select all" and continued searching. Every page works without it.
{
  const root = document.getElementById("bgt");
  const liveButton = () => root.querySelector("[data-refresh]");

  async function fetchPage(url) {
    const response = await fetch(url, {
      headers: { "X-Bgtasks-Refresh": "1" },
      redirect: "error",
      signal: AbortSignal.timeout(30000),
    });
    if (!response.ok) throw new Error(response.statusText);
    return new DOMParser().parseFromString(await response.text(), "text/html").getElementById("bgt");
  }

  const isSame = (a, b) => a.nodeName === b.nodeName && a.dataset?.key === b.dataset?.key;

  // Changes only the nodes that differ, so that focus, selection and opened tracebacks stay.
  function update(node, fresh, frozen = []) {
    if (frozen.includes(node)) return;
    if (node.nodeType !== Node.ELEMENT_NODE) {
      if (node.nodeValue !== fresh.nodeValue) node.nodeValue = fresh.nodeValue;
      return;
    }
    for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
      const value = fresh.getAttribute(name);
      if (name === "open" || node.getAttribute(name) === value) continue;
      if (value === null) node.removeAttribute(name);
      else node.setAttribute(name, value);
    }
    const spare = [...node.childNodes];
    [...fresh.childNodes].forEach((child, index) => {
      const found = spare.findIndex((each) => isSame(each, child));
      if (found < 0) return node.insertBefore(child, node.childNodes[index] ?? null);
      spare.splice(0, found).forEach((each) => each.remove());
      update(spare.shift(), child, frozen);
    });
    spare.forEach((each) => each.remove());
  }

  // What the user may be about to press: anything under the pointer, or with the keyboard's focus.
  const AIMED_AT = ":is(a, button, input, textarea, .bgt-alert, tr):is(:hover, :focus-visible), button:focus";
  // A form that is aimed at is left as it is, so that its buttons keep their meaning.
  const formsOf = (elements) => elements.map((each) => each.closest("form"));

  function placeOf(element, page) {
    const [box, origin] = [element, page].map((each) => each.getBoundingClientRect());
    return [Math.round(box.top - origin.top), Math.round(box.left - origin.left), element.getAttribute("href")].join();
  }

  // Tries the update on a copy of the page, which is gone again before it could be painted.
  function wouldMove(aimedAt, fresh) {
    if (!aimedAt.length) return false;
    const copy = root.cloneNode(true);
    const [originals, copies] = [root, copy].map((page) => [...page.querySelectorAll("*")]);
    const twins = aimedAt.map((each) => copies[originals.indexOf(each)]);
    update(copy, fresh.cloneNode(true), formsOf(twins));
    root.after(copy);
    const moves = twins.some((twin, n) => !copy.contains(twin) || placeOf(twin, copy) !== placeOf(aimedAt[n], root));
    copy.remove();
    return moves;
  }

  // Returns the state for the Live button to show.
  function show(fresh) {
    if (!fresh) return "lost";
    const aimedAt = [...root.querySelectorAll(AIMED_AT)].filter((each) => each !== liveButton());
    if (root.querySelector("form[aria-busy]") || wouldMove(aimedAt, fresh)) return "held";
    update(root, fresh, formsOf(aimedAt));
    return "live";
  }

  async function refresh() {
    const state = document.body.dataset;
    if (state.bgtLive !== "stopped" && !document.hidden) {
      const fresh = await fetchPage(location.href).catch(() => null);
      if (state.bgtLive !== "stopped") state.bgtLive = show(fresh);
    }
    setTimeout(refresh, liveButton().dataset.refresh * 1000);
  }

  // Follows "Search older" past pages without a match, and opens the first with one, or the last.
  async function continueSearch(link) {
    link.setAttribute("aria-busy", "true");
    for (;;) {
      const page = await fetchPage(link.href).catch(() => null);
      const next = page?.querySelector("[data-search-on]");
      if (!next || page.querySelector("tbody tr")) return location.assign(link.href);
      link.setAttribute("href", next.getAttribute("href"));
      update(root.querySelector(".bgt-notice"), page.querySelector(".bgt-notice"));
    }
  }

  root.addEventListener("click", (event) => {
    const link = event.target.closest("[data-search-on]:not([aria-busy])");
    if (link && !event.ctrlKey && !event.metaKey) {
      event.preventDefault();
      continueSearch(link);
    } else if (event.target.closest("[data-refresh]")) {
      const state = document.body.dataset;
      state.bgtLive = state.bgtLive === "stopped" ? "live" : "stopped";
    }
  });

  root.addEventListener("change", ({ target }) => {
    if (target.matches("[data-ticks], [name=all]")) {
      for (const box of target.form.querySelectorAll("table input")) box.checked = target.checked;
    }
    if (target.type === "checkbox" && !target.checked && target.form.elements.all) {
      target.form.elements.all.checked = false;
    }
  });

  if (liveButton()) {
    document.body.dataset.bgtLive = "live";
    setTimeout(refresh, liveButton().dataset.refresh * 1000);
  }
}
